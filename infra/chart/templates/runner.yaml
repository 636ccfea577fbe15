{{- if .Values.runner.enabled }}
{{- $pod := include "spendbus.client" (list . "runner" "runner") }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-runner-{{ list $pod .Values.runner | toJson | sha256sum | trunc 8 }}
spec:
  backoffLimit: {{ .Values.runner.backoffLimit }}
  podFailurePolicy:
    rules:
      # Only an interrupted run is ever retried: not one that failed or was aborted (1), has wrong settings (2),
      # or was stopped by its budget (3) or its timeout (124).
      - {action: FailJob, onExitCodes: {containerName: runner, operator: In, values: [1, 2, 3, 124]}}
  template:
    metadata:
      labels: {{ include "spendbus.labels" (list . "runner") }}
    spec:
      restartPolicy: Never
      {{- $pod | nindent 6 }}
          envFrom:
            - secretRef: {name: {{ required "runner.providerSecret is missing: name a Secret with the provider's key" .Values.runner.providerSecret | quote }}}
          args: {{ toJson .Values.runner.args }}
{{- end }}
