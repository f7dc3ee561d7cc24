{{- if .Values.standIns.enabled }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: gpubus-stand-in}
# The highest that is not critical: no scheduler preempts one, and kubelet evicts nothing for one.
value: 1000000000
description: Pods that keep a GPU which carries shares from looking free.
---
# The allocator makes its stand-ins from this. It owns them, so they go with it.
apiVersion: v1
kind: PodTemplate
metadata: {{- include "gpubus.metadata" (list . "stand-in") | nindent 2 }}
template:
  metadata:
    labels: {{- include "gpubus.labels" (list . "stand-in") | nindent 6 }}
    annotations:
      cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
  spec:
    imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
    priorityClassName: gpubus-stand-in
    automountServiceAccountToken: false
    enableServiceLinks: false
    terminationGracePeriodSeconds: 0
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      seccompProfile: {type: RuntimeDefault}
    containers:
      - name: stand-in
        {{- include "gpubus.image" . | nindent 8 }}
        command: [sleep, infinity]
        env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]
        securityContext: {{ include "gpubus.confined" . }}
{{- end }}
