{{- $names := append (values .Values.resourceNames) "gpubus.dev/share" | sortAlpha }}
{{- range .Values.ascend.chips }}
{{- $name := print "huawei.com/" .model }}
{{- $names = concat $names (list $name (print $name "-memory") (print $name "-core")) }}
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: gpubus}
webhooks:
  - name: pods.gpubus.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded # A later webhook may add a container or a volume.
    clientConfig: # The Job adds caBundle.
      service: {name: gpubus-allocator, namespace: {{ .Release.Namespace | quote }}, path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    objectSelector:
      matchExpressions:
        - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
    namespaceSelector:
      matchExpressions:
        - {key: hami.io/webhook, operator: NotIn, values: [ignore]}
        {{- with .Values.admission.namespaces }}
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
        {{- end }}
    matchConditions:
      # Limits have been copied to requests by now. The prefixes also catch most misspellings.
      - name: asks-for-an-accelerator
        expression: >-
          "gpubus.dev/gang" in object.metadata.?labels.orValue({}) ||
          [object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(
          group, group.exists(container, container.?resources.?requests.orValue({}).exists(name,
          name in {{ toJson $names }} ||
          name.matches("^(nvidia[.]com/(gpu|mig-)|huawei[.]com/Ascend)"))))
  # Always listed, since the Job gives both their caBundle by name.
  - name: hide-devices.gpubus.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore # Pods without devices start while the allocator is down.
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: gpubus-allocator, namespace: {{ .Release.Namespace | quote }}, path: /hide}
    {{- if .Values.admission.hideDevices.enabled }}
    rules: {{- include "gpubus.hiding.rules" . | indent 6 }}
    {{- include "gpubus.hiding.match" . | indent 4 }}
    matchConditions:
      - name: could-see-a-device
        expression: |-
          {{- include "gpubus.hiding.exposed" true | nindent 10 }}
    {{- end }}
