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
    labels: {app.kubernetes.io/part-of: gpubus}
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
---
# The right to create pods here would otherwise reach gpubus's Secrets, and every node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpubus-stand-ins}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, DELETE], resources: [pods]}
  matchConditions:
    - name: the-allocator
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpubus-allocator"
  variables:
    - name: pod
      expression: "object == null ? oldObject : object"
    - name: spec
      expression: variables.pod.spec
  validations:
    - expression: "'gpubus.dev/stand-in' in variables.pod.metadata.?labels.orValue({})"
      reason: Forbidden
      message: gpubus's allocator may create and delete only stand-ins
    - expression: >-
        object == null ||
        ![variables.spec.?hostNetwork, variables.spec.?hostPID, variables.spec.?hostIPC].exists(one, one.orValue(false)) &&
        variables.spec.?volumes.orValue([]).all(volume, has(volume.emptyDir) || has(volume.configMap) || has(volume.downwardAPI)) &&
        [variables.spec.containers, variables.spec.?initContainers.orValue([])].all(group, group.all(container,
        !container.?securityContext.?allowPrivilegeEscalation.orValue(true) && !container.?securityContext.?capabilities.?add.hasValue() &&
        !has(container.envFrom) && container.?env.orValue([]).all(variable, !variable.?valueFrom.?secretKeyRef.hasValue())))
      reason: Forbidden
      message: a stand-in may have no Secret, token, privilege or part of the host
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpubus-stand-ins}
spec: {policyName: gpubus-stand-ins, validationActions: [Deny]}
