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
      # A retry would spend the budget again (3, a budget stop; 124, the timeout), or fail alike (2, wrong settings).
      - {action: FailJob, onExitCodes: {containerName: runner, operator: In, values: [2, 3, 124]}}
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
