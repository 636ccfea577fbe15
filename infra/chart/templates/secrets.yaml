{{- range $role := list "runner" "service" "operator" }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
data:
  role.nk: {{ include "spendbus.generated" (list $ "keys" $role) | b64enc }}
  {{- with include "spendbus.ca" (list $) }}
  ca.crt: {{ b64enc . }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-web
data:
  SPENDBUS_VIEW_TOKEN: {{ include "spendbus.generated" (list . "web" "viewToken") | b64enc }}
  {{- with .Values.web.abortToken }}
  SPENDBUS_ABORT_TOKEN: {{ b64enc . }}
  {{- end }}
