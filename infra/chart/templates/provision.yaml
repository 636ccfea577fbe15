{{- /*
Not a hook: before the install there is no NATS, and with --wait a later hook would wait for the services,
which wait for it. A Job cannot be changed, so each revision has its own.
*/ -}}
{{- $pod := include "spendbus.client" (list . "provision" "operator") }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-provision-{{ list .Release.Revision $pod .Values.provision | toJson | sha256sum | trunc 8 }}
spec:
  backoffLimit: 12 # It fails until NATS has a leader.
  template:
    metadata:
      labels: {{ include "spendbus.labels" (list . "provision") }}
    spec:
      restartPolicy: OnFailure
      {{- $pod | nindent 6 }}
          args:
            - provision
            {{- with .Values.provision.replicas }}
            - --replicas={{ . }}
            {{- end }}
            {{- with .Values.provision.retention }}
            - --retention={{ . }}
            {{- end }}
