{{- range $component := list "ledger" "policy" "web" }}
{{- $self := list $ $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
spec:
  replicas: {{ (get $.Values $component).replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {{ include "spendbus.labels" $self }}
  template:
    metadata:
      labels: {{ include "spendbus.labels" $self }}
      annotations:
        spendbus/checksum: {{ include (print $.Template.BasePath "/secrets.yaml") $ | sha256sum | quote }}
    spec:
      {{- include "spendbus.spread" $self | nindent 6 }}
      {{- include "spendbus.client" (append $self "service") | nindent 6 }}
          {{- if eq $component "web" }}
            {{- $name := printf "%s-web" $.Release.Name }}
            {{- $inCluster := printf "%s.%s" $name $.Release.Namespace }}
            - {name: SPENDBUS_WEB_HOSTS, value: {{ concat (list $name $inCluster (print $inCluster ".svc") (print $inCluster ".svc.cluster.local")) $.Values.web.hosts | join "," | quote }}}
          envFrom: [{secretRef: {name: {{ $name }}}}]
          {{- end }}
          args: [serve, {{ $component }}, --host, 0.0.0.0, --port, "8321"]
          ports: [{name: http, containerPort: 8321}]
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, timeoutSeconds: 3, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 15, timeoutSeconds: 5}
---
{{ include "spendbus.disruptionBudget" $self }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-web
spec:
  selector: {{ include "spendbus.labels" (list . "web") }}
  ports: [{name: http, port: 8321}]
