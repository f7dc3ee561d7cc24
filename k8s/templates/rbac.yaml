{{- define "gpubus.clusterBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpubus-{{ last . | trimPrefix "gpubus-" | replace ":" "-" }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ last . | quote }}}
subjects:
  - {kind: ServiceAccount, name: gpubus-{{ index . 1 }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- define "gpubus.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpubus.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpubus-{{ last . }}}
subjects:
  - {kind: ServiceAccount, name: gpubus-{{ last . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{- range list "agent" "allocator" "scheduler" "credentials" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpubus.metadata" (list $ .) | nindent 2 }}
---
{{- end }}
{{- range list "agent" "allocator" "credentials" }}
{{ include "gpubus.clusterBinding" (list $ . (print "gpubus-" .)) }}
---
{{- end }}
{{- range list "system:kube-scheduler" "system:volume-scheduler" }}
{{ include "gpubus.clusterBinding" (list $ "scheduler" .) }}
---
{{- end }}
{{- range list "allocator" "scheduler" "credentials" }}
{{ include "gpubus.binding" (list $ .) }}
---
{{- end }}
{{- range list "allocator" "scheduler" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpubus.metadata" (list $ .) | nindent 2 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [gpubus-{{ . }}]}
  {{- if eq . "allocator" }}
  - {apiGroups: [""], resources: [podtemplates], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpubus-allocator}
rules:
  - {apiGroups: [""], resources: [pods, nodes, namespaces, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattachments], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses, podgroups], verbs: [list, watch]}
  - {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods, pods/status, nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpubus-agent}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  {{- if eq .Values.agent.delivery "dra" }}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, create, update, delete]}
  {{- end }}
