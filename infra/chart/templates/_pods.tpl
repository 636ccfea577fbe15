{{/* Each takes a list: the root context, then what its first line names. */}}

{{- define "spendbus.labels" -}}
{{- $root := index . 0 }}{{ $component := index . 1 -}}
{app.kubernetes.io/name: spendbus, app.kubernetes.io/instance: {{ quote $root.Release.Name }}, app.kubernetes.io/component: {{ $component }}}
{{- end }}

{{- define "spendbus.generated" -}}
{{- $root := index . 0 }}{{ $section := index . 1 }}{{ $key := index . 2 -}}
{{- required (printf "%s.%s is missing: run `spendbus init DIR`, and pass -f DIR/values.yaml" $section $key) (get (get $root.Values $section | default dict) $key) -}}
{{- end }}

{{- define "spendbus.ca" -}}
{{- $root := index . 0 -}}
{{- if $root.Values.nats.existing.url }}{{ $root.Values.nats.existing.ca }}{{ else }}{{ include "spendbus.generated" (list $root "tls" "ca") }}{{ end -}}
{{- end }}

{{- define "spendbus.pod" -}}
{{- $root := index . 0 -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "spendbus.confined" -}}
securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "spendbus.spread" -}}
topologySpreadConstraints:
{{- range $key := list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - {maxSkew: 1, topologyKey: {{ $key }}, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {{ include "spendbus.labels" $ }}}}
{{- end }}
{{- end }}

{{- define "spendbus.disruptionBudget" -}}
{{- $root := index . 0 }}{{ $component := index . 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $root.Release.Name }}-{{ $component }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "spendbus.labels" . }}
{{- end }}

{{/* A pod that runs spendbus in one role. It ends inside the container's `env`, so that the caller can go on. */}}
{{- define "spendbus.client" -}}
{{- $root := index . 0 }}{{ $component := index . 1 }}{{ $role := index . 2 -}}
{{- $values := $root.Values }}{{ $own := get $values $component -}}
{{ include "spendbus.pod" . }}
volumes:
  - {name: tmp, emptyDir: {}}
  - {name: role, secret: {secretName: {{ $root.Release.Name }}-{{ $role }}, defaultMode: 288}}
containers:
  - name: {{ $component }}
    image: {{ required "image.repository is missing: build infra/Dockerfile, push it, and --set image.repository" $values.image.repository }}:{{ $values.image.tag | default $root.Chart.AppVersion }}
    {{ include "spendbus.confined" . }}
    resources: {{ toJson $own.resources }}
    workingDir: /tmp
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      - {name: role, mountPath: /etc/spendbus, readOnly: true}
    env:
      - {name: HOME, value: /tmp}
      - {name: SPENDBUS_NATS_URL, value: {{ $values.nats.existing.url | default (printf "tls://%s-nats:4222" $root.Release.Name) | quote }}}
      - {name: SPENDBUS_NATS_CREDS, value: /etc/spendbus/role.nk}
      {{- if include "spendbus.ca" . }}
      - {name: SPENDBUS_NATS_CA, value: /etc/spendbus/ca.crt}
      {{- end }}
      {{- range $own.env }}
      - {{ toJson . }}
      {{- end }}
{{- end }}
