{{- $agent := .Values.agent }}
{{- $enforcement := .Values.enforcement }}
{{- $real := empty .Values.simulation.devices }}
{{- $nvidiaConfig := and $real $agent.nvidiaPlugin.configMap }}
{{- $library := print $agent.stateDir "/libvgpu.so" }}

{{- /* The node's folders. Each has the same path in the container, since CDI specs name them. */}}
{{- $written := dict "state" $agent.stateDir "cdi" "/var/run/cdi" "device-plugins" (print $agent.kubeletDir "/device-plugins") }}
{{- if eq $agent.delivery "dra" }}
{{- $_ := set $written "dra-plugin" (print $agent.kubeletDir "/plugins/gpu.gpubus.dev") }}
{{- $_ := set $written "dra-registry" (print $agent.kubeletDir "/plugins_registry") }}
{{- end }}
{{- /* Folders, since a mounted socket would go stale when its runtime restarts. */}}
{{- $read := dict "containerd" "/run/containerd" "crio" "/run/crio" "k3s" "/run/k3s/containerd" }}
{{- with $agent.runtimeSocket }}{{ $read = dict "runtime" (dir .) }}{{ end }}
{{- if $real }}
{{- $read = merge $read (dict "gpu-operator" "/run/nvidia" "static-cdi" "/etc/cdi") }}
{{- if or $nvidiaConfig (eq $enforcement.mode "mps") }}{{ $read = merge $read (dict "mps" $enforcement.mps.pipeDir "mps-shm" $enforcement.mps.shmDir) }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpubus.metadata" (list . "agent") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ include "gpubus.selector" "agent" }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels: {{- include "gpubus.labels" (list . "agent") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: agent
        gpubus.dev/files: {{ list .Values.ascend.chips $agent.nodeOverrides | toJson | sha256sum | quote }}
    spec:
      serviceAccountName: gpubus-agent
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: system-node-critical
      enableServiceLinks: false
      {{- if $real }}
      hostPID: true # The driver lists only the GPU processes that the caller can see.
      {{- end }}
      terminationGracePeriodSeconds: 45 # It serves the pods that are bound already.
      tolerations: {{ toJson $agent.tolerations }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      {{- if and $real (not $agent.nodeSelector) }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range $label, $value := $agent.acceleratorLabels }}
              - matchExpressions: [{key: {{ quote $label }}, operator: In, values: [{{ quote $value }}]}]
              {{- end }}
      {{- end }}
      securityContext:
        runAsUser: 0 # Kubelet's and the runtime's sockets are root's.
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      {{- if and $real (eq $enforcement.mode "hami-core") }}
      initContainers:
        - name: hami-core
          image: {{ $enforcement.hamiCore.image | quote }}
          command: [sh, -c, {{ .Files.Get "files/install-hami-core.sh" | replace "$" "$$" | quote }}, sh]
          args: [{{ quote $enforcement.hamiCore.library }}, {{ quote $library }}]
          env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}] # The image asks for all.
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext: {{ include "gpubus.confined" . }}
          volumeMounts: [{name: state, mountPath: {{ quote $agent.stateDir }}}]
      {{- end }}
      containers:
        - name: agent
          {{- include "gpubus.image" . | nindent 10 }}
          {{- if not $real }}
          command: [sh, -c, 'printf %s "$FLEET" >/tmp/fleet.json && exec gpubus "$@"', sh]
          {{- end }}
          args:
            - node-agent
            - --node=$(NODE)
            - --listen-address=$(POD_IP)
            - --metrics-port=9400
            - --delivery={{ $agent.delivery }}
            - --state-dir={{ $agent.stateDir }}
            {{- if $real }}
            - --node-overrides=/etc/gpubus/files/node-overrides.json
            - --enforcement={{ $enforcement.mode }}
            - --hami-core-library={{ $library }}
            - --mps-pipe-dir={{ $enforcement.mps.pipeDir }}
            - --mps-shm-dir={{ $enforcement.mps.shmDir }}
            {{- if $nvidiaConfig }}
            - --nvidia-plugin-config=/etc/gpubus/nvidia-plugin
            {{- with $agent.nvidiaPlugin.default }}
            - {{ print "--nvidia-plugin-default=" . | quote }}
            {{- end }}
            {{- end }}
            {{- else }}
            - --fleet=/tmp/fleet.json
            {{- end }}
            {{- include "gpubus.vocabularyFlags" . | nindent 12 }}
            {{- include "gpubus.flags" $agent.settings | nindent 12 }}
          env:
            {{- include "gpubus.env" (list . "agent") | nindent 12 }}
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- /* Variables, so that `gpubus doctor` has them too. */}}
            - {name: GPUBUS_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: GPUBUS_KUBELET_DIR, value: {{ quote $agent.kubeletDir }}}
            {{- with $agent.runtimeSocket }}
            - {name: GPUBUS_RUNTIME_SOCKET, value: {{ quote . }}}
            {{- end }}
            {{- if $real }}
            - name: LD_LIBRARY_PATH # what Huawei's DCMI library links
              value: /host/usr/local/Ascend/driver/lib64/common:/host/usr/local/Ascend/driver/lib64/driver
            {{- else }}
            - name: FLEET
              value: {{ dict "nodes" (list (dict "name" "$(NODE)" "devices" .Values.simulation.devices)) | toJson | quote }}
            {{- end }}
          ports: [{name: metrics, containerPort: 9400}]
          {{- include "gpubus.probes" "HTTP" | nindent 10 }}
          resources: {{ toJson $agent.resources }}
          {{- if $real }}
          # For every card's device nodes, MIG's events and the kernel log.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          {{- else }}
          securityContext: {{ include "gpubus.confined" . }}
          {{- end }}
          volumeMounts:
            - {name: login, mountPath: /etc/gpubus/login}
            - {name: files, mountPath: /etc/gpubus/files}
            {{- if $nvidiaConfig }}
            - {name: nvidia-plugin, mountPath: /etc/gpubus/nvidia-plugin}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $path := $written }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}}
            {{- end }}
            {{- range $name, $path := $read }}
            - {name: {{ $name }}, mountPath: {{ quote $path }}, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- if $real }}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
        {{- if and $real $agent.gpuOperatorToolkitDir }}
        - name: driver-spec
          {{- include "gpubus.image" . | nindent 10 }}
          command: [sh, -c, {{ .Files.Get "files/generate-driver-spec.sh" | replace "$" "$$" | quote }}, sh]
          args: [{{ quote $agent.gpuOperatorToolkitDir }}]
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: toolkit-tmp, mountPath: /host/tmp} # nvidia-ctk prints through a temporary file.
            - {name: cdi, mountPath: /var/run/cdi}
        {{- end }}
      volumes:
        - name: login
          secret: {{ include "gpubus.secret" (list "login-agent" "password" "ca.crt") }}
        - name: files
          configMap: {name: gpubus-files}
        {{- with $nvidiaConfig }}
        - name: nvidia-plugin
          configMap: {name: {{ quote . }}}
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- range $name, $path := merge dict $written $read }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if $real }}
        - name: host # for the driver's libraries
          hostPath: {path: /}
        - name: toolkit-tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- end }}
