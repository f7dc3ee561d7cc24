apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpubus-assignments}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  matchConditions:
    - name: not-the-allocator
      expression: request.userInfo.username != "system:serviceaccount:{{ .Release.Namespace }}:gpubus-allocator"
  variables:
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
    - name: changed
      expression: >-
        variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key]) +
        variables.before.filter(key, !(key in variables.after))
  validations:
    - expression: "!('gpubus.dev/devices' in variables.changed)"
      reason: Forbidden
      message: only gpubus's allocator may set or change the annotation gpubus.dev/devices
    - expression: >-
        request.userInfo.username in {{ toJson .Values.admission.otherAssigners }} ||
        !variables.changed.exists(key, key.matches(
        "^(hami[.]io/(.+-devices-(allocated|to-allocate)|vgpu-(node|time|mig-allocations)|bind-(time|phase))|huawei[.]com/Ascend[^/]*)$"))
      reason: Forbidden
      message: >-
        only gpubus's allocator, and the users in its chart's admission.otherAssigners, may set or
        change HAMi's and Huawei's assignment annotations
    # A runtime that passes pod annotations on would add the devices that these name.
    - expression: "!variables.changed.exists(key, key.startsWith('cdi.k8s.io/') && key in variables.after)"
      reason: Forbidden
      message: pods may not name devices in cdi.k8s.io annotations; ask for them as resources
    # NVIDIA's NRI plugin does the same. It gives management devices only to the GPU Operator's pods.
    - expression: >-
        variables.changed.all(key, key.split("/")[0] != "nvidia.cdi.k8s.io" || !(key in variables.after) ||
        variables.after[key].split(",").all(name, name.startsWith("management.nvidia.com/gpu=")))
      reason: Forbidden
      message: pods may not name devices in nvidia.cdi.k8s.io annotations; ask for them as resources
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpubus-assignments}
spec: {policyName: gpubus-assignments, validationActions: [Deny]}
