{{/* Most helpers take a list: the root context, then a component's name. */}}

{{- define "gpubus.selector" -}}
{app.kubernetes.io/name: gpubus, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{- define "gpubus.labels" -}}
{{- $ := first . -}}
app.kubernetes.io/name: gpubus
app.kubernetes.io/component: {{ index . 1 }}
app.kubernetes.io/instance: {{ $.Release.Name | quote }}
{{- end }}

{{/* A third item is the object's name, where that is not the component's. */}}
{{- define "gpubus.metadata" -}}
name: gpubus-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "gpubus.labels" . | nindent 2 }}
{{- end }}

{{- define "gpubus.image" -}}
{{- $repository := required "image.repository is required: build the Dockerfile, push it and name it here (docs/install.md)" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The pod fields of everything but the agent. */}}
{{- define "gpubus.controlPod" -}}
{{- $ := first . -}}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
priorityClassName: {{ $.Values.control.priorityClassName | quote }}
nodeSelector: {{ toJson $.Values.control.nodeSelector }}
tolerations: {{ toJson $.Values.control.tolerations }}
enableServiceLinks: false # They would be named GPUBUS_*, like settings.
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        podAffinityTerm:
          topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels: {{ include "gpubus.selector" (last .) }}
{{- end }}

{{- define "gpubus.confined" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Takes the scheme: HTTP or HTTPS. */}}
{{- define "gpubus.probes" -}}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /livez, port: metrics, scheme: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
livenessProbe:
  httpGet: {path: /livez, port: metrics, scheme: {{ . }}}
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: metrics, scheme: {{ . }}}
  periodSeconds: 2
  timeoutSeconds: 5
{{- end }}

{{- define "gpubus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "gpubus.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "gpubus.selector" (last .) }}
{{- end }}

{{/* A map of settings as flags. Helm reads every number as a float, so they go through JSON. */}}
{{- define "gpubus.flags" -}}
{{- range $name, $value := . }}
{{- if kindIs "bool" $value }}
- --{{ ternary "" "no-" $value }}{{ $name }}
{{- else if kindIs "slice" $value }}
- {{ printf "--%s=%s" $name (join "," $value) | quote }}
{{- else }}
- {{ printf "--%s=%s" $name (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the agent and the allocator must agree on. */}}
{{- define "gpubus.vocabularyFlags" -}}
- --gpu-resource={{ .Values.resourceNames.gpu }}
- --memory-resource={{ .Values.resourceNames.memory }}
- --memory-percentage-resource={{ .Values.resourceNames.memoryPercentage }}
- --cores-resource={{ .Values.resourceNames.cores }}
- --{{ ternary "" "no-" .Values.ascend.superpod }}ascend-superpod
- --ascend-chips=/etc/gpubus/files/chips.json
{{- end }}

{{/* A new name replaces the StatefulSet: a lone server cannot join a cluster, nor gain a volume. */}}
{{- define "gpubus.natsName" -}}
nats{{ if gt (int .Values.nats.servers) 1 }}-cluster{{ end }}{{ if .Values.nats.persistence.enabled }}-stored{{ end }}
{{- end }}

{{- define "gpubus.natsHosts" -}}
{{- range $number := until (int .Values.nats.servers) -}}
{{ if $number }} {{ end }}gpubus-{{ include "gpubus.natsName" $ }}-{{ $number }}.gpubus-nats.{{ $.Release.Namespace }}.svc
{{- end }}
{{- end }}

{{/* The second item is the NATS role. Variables, so that `kubectl exec` has them too. */}}
{{- define "gpubus.env" -}}
{{- $ := first . -}}
{{- $urls := list }}
{{- range splitList " " (include "gpubus.natsHosts" $) }}
{{- $urls = append $urls (printf "nats://%s:4222" .) }}
{{- end -}}
- {name: GPUBUS_NATS_URL, value: {{ $.Values.nats.externalUrl | default (join "," $urls) | quote }}}
- {name: GPUBUS_NATS_USER, value: {{ last . }}}
- {name: GPUBUS_NATS_PASSWORD_FILE, value: /etc/gpubus/login/password}
- {name: GPUBUS_NATS_CA, value: /etc/gpubus/login/ca.crt}
- {name: GPUBUS_NATS_REPLICAS, value: {{ $.Values.nats.servers | quote }}}
- {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- range (get $.Values (last .) | default dict).env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* A Secret's name and keys. Naming the keys holds a pod back until the Job has written them. */}}
{{- define "gpubus.secret" -}}
{secretName: gpubus-{{ first . }}, defaultMode: 288, items: [
{{- range rest . }}{key: {{ . }}, path: {{ . }}}, {{ end -}}
]}
{{- end }}

{{- define "gpubus.ownSecrets" -}}
{{ concat .Values.ownSecrets (ternary (list "nats-tls") list (ne .Values.nats.externalUrl "")) | uniq | join "," }}
{{- end }}
