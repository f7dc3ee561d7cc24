{{- define "gpubus.schedulerConfig" -}}
{{- $names := .Values.resourceNames }}
{{- $sizes := list $names.memory $names.memoryPercentage $names.cores "nvidia.com/priority" }}
{{- $models := list "Ascend310P" "Ascend910A" "Ascend910B2" "Ascend910B3" "Ascend910B4" "Ascend910B4-1" "Ascend910C" }}
{{- range .Values.ascend.chips }}{{ $models = append $models .model }}{{ end }}
{{- range uniq $models }}
{{- $sizes = concat $sizes (list (printf "huawei.com/%s-memory" .) (printf "huawei.com/%s-core" .)) }}
{{- end -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection:
  resourceName: gpubus-scheduler
  resourceNamespace: {{ .Release.Namespace | quote }}
# For when it refuses the allocator's choice: a sample might hold no other node with room.
percentageOfNodesToScore: 100
profiles:
  - schedulerName: gpubus-extended
    plugins:
      postFilter: {disabled: [{name: DefaultPreemption}]} # The allocator preempts.
    pluginConfig:
      - name: NodeResourcesFit
        args:
          # No Node lists the sizes. Cards are the allocator's to count, since stand-ins give way.
          ignoredResources: {{ toJson (append $sizes $names.gpu) }}
extenders:
  # It has no managedResources, since MIG's names cannot be listed.
  - urlPrefix: https://gpubus-allocator.{{ .Release.Namespace }}.svc:9444
    filterVerb: filter
    bindVerb: bind
    nodeCacheCapable: true
    ignorable: false
    httpTimeout: 30s
    enableHTTPS: true
    tlsConfig:
      certFile: /etc/gpubus/tls/tls.crt
      keyFile: /etc/gpubus/tls/tls.key
      caFile: /etc/gpubus/tls/ca.crt
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "gpubus.metadata" (list . "scheduler") | nindent 2 }}
data:
  config.yaml: | {{- include "gpubus.schedulerConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "gpubus.metadata" (list . "scheduler") | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  selector:
    matchLabels: {{ include "gpubus.selector" "scheduler" }}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "scheduler") | nindent 8 }}
      annotations:
        gpubus.dev/files: {{ include "gpubus.schedulerConfig" . | sha256sum | quote }}
    spec:
      {{- include "gpubus.controlPod" (list . "scheduler") | nindent 6 }}
      serviceAccountName: gpubus-scheduler
      containers:
        - name: scheduler
          {{- /* Providers add a suffix, as in v1.34.1-eks-3025e55. */}}
          {{- $version := regexFind "^v[0-9]+\\.[0-9]+\\.[0-9]+" .Capabilities.KubeVersion.Version }}
          image: {{ .Values.scheduler.repository }}:{{ .Values.scheduler.tag | default $version }}
          command:
            - kube-scheduler
            - --config=/etc/gpubus/scheduler/config.yaml
            - --authentication-skip-lookup # Its port serves only probes.
          ports: [{name: metrics, containerPort: 10259}]
          {{- include "gpubus.probes" "HTTPS" | nindent 10 }}
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{ include "gpubus.confined" . }}
          volumeMounts:
            - {name: config, mountPath: /etc/gpubus/scheduler}
            - {name: tls, mountPath: /etc/gpubus/tls}
      volumes:
        - name: config
          configMap: {name: gpubus-scheduler}
        - name: tls
          secret: {{ include "gpubus.secret" (list "scheduler-tls" "tls.crt" "tls.key" "ca.crt") }}
---
{{ include "gpubus.disruptionBudget" (list . "scheduler") }}
