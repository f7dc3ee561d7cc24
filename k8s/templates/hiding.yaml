{{- /*
NVIDIA's and Huawei's runtimes give a container the devices that a variable names. These policies
and the second webhook override it. The allocator's admission/hiding.py explains the rule.
*/}}

{{- define "gpubus.hiding.match" }}
namespaceSelector: # by name, since a tenant may be able to label its pods and namespace
  matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values: {{ append .Values.admission.hideDevices.exceptNamespaces .Release.Namespace | toJson }}
{{- end }}

{{- define "gpubus.hiding.rules" }}
- {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
- {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
{{- end }}

{{- /* The first of `hiding` is the value to set. */}}
{{- define "gpubus.hiding.vendors" }}
- {variable: NVIDIA_VISIBLE_DEVICES, hiding: [void, none, ""], resources: "^nvidia[.]com/(gpu|mig-)"}
- {variable: ASCEND_VISIBLE_DEVICES, hiding: ["", void], resources: "^huawei[.]com/Ascend"}
{{- end }}

{{- /* Given a vendor, whether `container` must see none of its devices. */}}
{{- define "gpubus.hiding.applies" -}}
!container.?securityContext.?privileged.orValue(false) &&
!("SYS_ADMIN" in container.?securityContext.?capabilities.?add.orValue([])) &&
(oldObject == null || !oldObject.spec.?ephemeralContainers.orValue([]).exists(old, old.name == container.name)) &&
(object.spec.?nodeName.orValue("") != "" || !container.?resources.?requests.orValue({}).exists(name, amount,
  name.matches({{ quote .resources }}) && string(amount) != "0" &&
  !(object.spec.schedulerName in ["gpubus", "gpubus-extended"] && name.matches("/gpu(mem|cores)|-(memory|core)$"))))
{{- end }}

{{- /* Given a vendor, whether the variable `one` may name its devices. */}}
{{- define "gpubus.hiding.names" -}}
one.name == {{ quote .variable }} && (has(one.valueFrom) || !(one.?value.orValue("") in {{ toJson .hiding }}))
{{- end }}

{{- /* Whether a new container names devices or, given true, leaves that to its image. */}}
{{- define "gpubus.hiding.exposed" -}}
(oldObject == null ? object.spec.containers + object.spec.?initContainers.orValue([]) :
  object.spec.?ephemeralContainers.orValue([])).exists(container, false
{{- range include "gpubus.hiding.vendors" . | fromYamlArray }} ||
  (container.?env.orValue([]).exists(one, {{ include "gpubus.hiding.names" . }})
  {{- if $ }} || !container.?env.orValue([]).exists(one, one.name == {{ quote .variable }}){{ end }}) &&
  {{- include "gpubus.hiding.applies" . | nindent 2 }}
{{- end }})
{{- end }}

{{- if .Values.admission.hideDevices.enabled }}
{{- /* While the webhook is down a pod starts as it is, unless it sets a variable itself. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpubus-hide-devices}
spec:
  failurePolicy: Fail
  matchConstraints:
    {{- include "gpubus.hiding.match" . | indent 4 }}
    resourceRules: {{- include "gpubus.hiding.rules" . | indent 6 }}
  validations:
    - expression: |-
        !{{ include "gpubus.hiding.exposed" false | indent 8 | trim }}
      reason: Forbidden
      message: >-
        a container may not name devices in NVIDIA_VISIBLE_DEVICES or ASCEND_VISIBLE_DEVICES;
        ask for them as resources
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpubus-hide-devices}
spec: {policyName: gpubus-hide-devices, validationActions: [Deny]}

{{- /* Where the API server can do it alone, the rule holds through any outage of ours. */}}
{{- $version := "" }}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" }}
{{- if $.Capabilities.APIVersions.Has (print . "/MutatingAdmissionPolicy") }}{{ $version = . }}{{ end }}
{{- end }}
{{- if $version }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicy
metadata: {name: gpubus-hide-devices}
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    {{- include "gpubus.hiding.match" . | indent 4 }}
    resourceRules: {{- include "gpubus.hiding.rules" . | indent 6 }}
  matchConditions:
    - name: could-see-a-device
      expression: |-
        {{- include "gpubus.hiding.exposed" true | nindent 8 }}
  mutations:
    {{- range $vendor := include "gpubus.hiding.vendors" . | fromYamlArray }}
    {{- $hidden := dict "name" $vendor.variable "value" (first $vendor.hiding) | toJson }}
    {{- range list "containers" "initContainers" "ephemeralContainers" }}
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          object.spec.?{{ . }}.orValue([]).transformList(index, container,
            oldObject {{ eq . "ephemeralContainers" | ternary "!=" "==" }} null &&
            {{- include "gpubus.hiding.applies" $vendor | nindent 12 }},
            JSONPatch{op: "add", path: "/spec/{{ . }}/" + string(index) + "/env", value:
              container.?env.orValue([]).map(one, {{ include "gpubus.hiding.names" $vendor }} ? dyn({{ $hidden }}) : dyn(one)) +
              (container.?env.orValue([]).exists(one, one.name == {{ quote $vendor.variable }}) ? [] : [dyn({{ $hidden }})])})
    {{- end }}
    {{- end }}
---
apiVersion: {{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata: {name: gpubus-hide-devices}
spec: {policyName: gpubus-hide-devices}
{{- end }}
{{- end }}
