{{- if not .Values.nats.existing.url }}
{{- $name := printf "%s-nats" .Release.Name }}
{{- $self := list . "nats" }}
{{- $labels := include "spendbus.labels" $self }}
{{- if not .Values.nats.config }}
{{- fail "nats.config is missing: run `spendbus init DIR`, and pass -f DIR/values.yaml" }}
{{- end }}
{{- if not (has (printf "*.%s-peers" $name) (.Values.tls.hosts | default list)) }}
{{- fail (printf "the certificate is not for this release: run `spendbus init DIR --release %s`" .Release.Name) }}
{{- end }}
{{- $config := deepCopy .Values.nats.config }}
{{- $routes := list }}
{{- range until 3 }}
{{- $routes = append $routes (printf "tls://%s-%d.%s-peers:6222" $name . $name) }}
{{- end }}
{{- $mutual := merge (dict "ca_file" "/etc/nats/tls/ca.crt" "verify" true) $config.tls }}
{{- $_ := set $config "cluster" (dict "name" $name "listen" "0.0.0.0:6222" "routes" $routes "no_advertise" true "tls" $mutual) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
data:
  {{- /* nats-server does not read the \u003e that toJson writes for a wildcard. */}}
  nats.conf: {{ toPrettyJson $config | replace "\\u003e" ">" | quote }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  ca.crt: {{ include "spendbus.ca" $self | b64enc }}
  server.crt: {{ include "spendbus.generated" (list . "tls" "cert") | b64enc }}
  server.key: {{ include "spendbus.generated" (list . "tls" "key") | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{ $labels }}
  ports: [{name: client, port: 4222}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-peers
spec:
  clusterIP: None
  publishNotReadyAddresses: true # No server is ready until it has found the others.
  selector: {{ $labels }}
  ports: [{name: routes, port: 6222}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
spec:
  replicas: 3
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations:
        spendbus/checksum: {{ list $config .Values.tls | toJson | sha256sum | quote }}
    spec:
      {{- include "spendbus.pod" $self | nindent 6 }}
      {{- include "spendbus.spread" $self | nindent 6 }}
      terminationGracePeriodSeconds: 60
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tls, secret: {secretName: {{ $name }}, defaultMode: 288}}
      containers:
        - name: nats
          image: {{ .Values.nats.image }}
          args: [--config, /etc/nats/config/nats.conf, --name, $(POD_NAME)]
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{ include "spendbus.confined" $self }}
          resources: {{ toJson .Values.nats.resources }}
          ports:
            - {name: client, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          volumeMounts:
            - {name: config, mountPath: /etc/nats/config, readOnly: true}
            - {name: tls, mountPath: /etc/nats/tls, readOnly: true}
            - {name: data, mountPath: /data}
          # The full check holds a rolling upgrade back until this server's streams have caught up.
          startupProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 180}
          readinessProbe: {httpGet: {path: "/healthz?js-server-only=true", port: monitor}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}, periodSeconds: 30, timeoutSeconds: 5}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.nats.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ .Values.nats.storage }}}}
---
{{ include "spendbus.disruptionBudget" $self }}
{{- end }}
