{{- if .Values.monitoring.enabled }}
{{- if .Capabilities.APIVersions.Has "monitoring.coreos.com/v1" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpubus.metadata" (list . "monitoring") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpubus}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [agent, health, allocator]}
  # HAMi's series name a tenant by the labels namespace, pod and container.
  podMetricsEndpoints: [{port: metrics, honorLabels: true}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpubus.metadata" (list . "monitoring") | nindent 2 }}
    {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpubus.metadata" (list . "monitoring" "grafana-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  gpubus.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
