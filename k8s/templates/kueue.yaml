{{- if .Values.kueue.counts }}
{{- $names := .Values.resourceNames }}
# Kueue adds up the figures in a Job's template, which gpubus's webhook has not rewritten.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: gpubus-kueue}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE], resources: [jobs]}
      # Every other kind of job becomes one of these.
      - {apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [workloads]}
  matchConditions:
    - name: queued
      expression: >-
        request.kind.kind == "Workload" || "kueue.x-k8s.io/queue-name" in object.metadata.?labels.orValue({})
  variables:
    - name: specs
      expression: >-
        request.kind.kind == "Pod" ? [object.spec] : request.kind.kind == "Job" ? [object.spec.template.spec] :
        object.spec.podSets.map(set, set.template.spec)
    # Each container's limits and requests, in one list for each of a pod's two kinds of container.
    - name: groups
      expression: >-
        (variables.specs.map(spec, spec.containers) + variables.specs.map(spec, spec.?initContainers.orValue([]))).map(
        group, group.map(one, one.?resources.?limits.orValue({})) + group.map(one, one.?resources.?requests.orValue({})))
  validations:
    {{- if eq .Values.kueue.counts "cards" }}
    - expression: >-
        variables.groups.all(group, group.all(asked, {{ quote $names.gpu }} in asked || "gpubus.dev/share" in asked ||
        !{{ list $names.memory $names.memoryPercentage $names.cores | toJson }}.exists(size, size in asked)))
      message: >-
        Kueue counts cards here, so give {{ $names.gpu }}: 1 beside a share's size
    {{- else }}
    - expression: >-
        variables.groups.all(group, group.all(asked, !({{ quote $names.memoryPercentage }} in asked) &&
        ({{ quote $names.memory }} in asked || !({{ quote $names.cores }} in asked || "gpubus.dev/share" in asked))))
      message: >-
        Kueue counts GPU memory here, so give a share's size in MiB, like {{ $names.memory }}: 6144,
        or ask for whole cards with {{ $names.gpu }} alone
    # From 4Mi on, gpubus reads a figure as bytes. Kueue would count each byte as a MiB.
    - expression: >-
        variables.groups.all(group, group.all(asked, !({{ quote $names.memory }} in asked) ||
        quantity(string(asked[{{ quote $names.memory }}])).isLessThan(quantity("4Mi"))))
      message: >-
        Kueue counts {{ $names.memory }} as it is written, so give it as a plain number of MiB: 6144 for 6Gi
    - expression: >-
        variables.groups.all(group, group.all(asked, !({{ quote $names.memory }} in asked) ||
        !({{ quote $names.gpu }} in asked) && string(asked[?"gpubus.dev/share"].orValue("1")) == "1"))
      message: >-
        Kueue counts {{ $names.gpu }} as whole cards here, and {{ $names.memory }} once. Ask for a share of one card
        with {{ $names.memory }} alone, or for whole cards with {{ $names.gpu }} alone
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: gpubus-kueue}
spec: {policyName: gpubus-kueue, validationActions: [Deny]}
{{- end }}
