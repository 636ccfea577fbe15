{{- if .Values.networkPolicy.enabled }}
{{- $release := dict "app.kubernetes.io/name" "spendbus" "app.kubernetes.io/instance" .Release.Name }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-closed
spec:
  podSelector: {matchLabels: {{ toJson $release }}}
  policyTypes: [Ingress]
{{- /* A rule with no peers would let everyone in. */}}
{{- with .Values.networkPolicy.webFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-web
spec:
  podSelector: {matchLabels: {{ include "spendbus.labels" (list $ "web") }}}
  policyTypes: [Ingress]
  ingress: [{ports: [{port: 8321}], from: {{ toJson . }}}]
{{- end }}
{{- if not .Values.nats.existing.url }}
{{- $nats := include "spendbus.labels" (list . "nats") }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-nats
spec:
  podSelector: {matchLabels: {{ $nats }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6222}]
      from: [{podSelector: {matchLabels: {{ $nats }}}}]
    - ports: [{port: 4222}]
      from:
        - podSelector: {matchLabels: {{ toJson $release }}}
        {{- range .Values.networkPolicy.natsFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
