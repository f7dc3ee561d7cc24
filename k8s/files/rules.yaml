groups:
  - name: gpubus.alerts
    rules:
      - alert: GpubusCardUnhealthy
        expr: max by (node, uuid, reason, action) (gpubus_card_problem{state="unhealthy", reason!="held", action!="none"})
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} is unhealthy ({{ $labels.reason }})"
          description: "It needs: {{ $labels.action }}. `gpubus history` tells what happened."
      - alert: GpubusNodesSilent
        expr: max(gpubus_silent_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agents of {{ $value }} nodes are silent, so no pods are placed there"
      - alert: GpubusAgentNotServing
        expr: max by (node) (gpubus_agent_serving) == 0 and on (node) gpubus_agent_gpus > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} cannot give containers their devices"
          description: "Its log and `gpubus doctor` give the reason."
      - alert: GpubusNoAllocator
        expr: absent(gpubus_allocator_leading == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No allocator is deciding, so pods that ask for accelerators do not start
      - alert: GpubusNoHealthService
        expr: absent(gpubus_health_leading == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No health service is judging events, so every card is unknown and no pod is placed
      - alert: GpubusJetStreamDiskFull
        expr: max(gpubus_jetstream_disk_full) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: JetStream has no room for verdicts, so every card is unknown and no pod is placed
      - alert: GpubusClash
        expr: max by (node, reason) (gpubus_card_problem{reason=~"uuid_clash|name_clash"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Two agents report the name or a card of {{ $labels.node }} ({{ $labels.reason }})"
      - alert: GpubusJournalNotWritten
        expr: gpubus_agent_journal_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write its journal, so events wait in memory only"
      - alert: GpubusBusDisconnected
        expr: gpubus_bus_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach NATS"
      - alert: GpubusEventsUnjudged
        expr: max by (node) (gpubus_agent_oldest_unjudged_seconds) > 120
        labels: {severity: warning}
        annotations:
          summary: "Hardware events of {{ $labels.node }} have waited for over two minutes"
      - alert: GpubusEvictionsSuspended
        expr: max(gpubus_eviction_breaker_open) == 1
        labels: {severity: critical}
        annotations:
          summary: So many cards have failed at once that no pods are evicted from them
      - alert: GpubusWritesRefused
        expr: sum(rate(gpubus_write_failures_total{outcome="refused"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server keeps refusing assignments; the allocator's log says why
      - alert: GpubusMessagesRefused
        expr: sum by (cause) (rate(gpubus_refused_messages_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Messages on the bus keep being refused ({{ $labels.cause }})"
      - alert: GpubusPodsWaiting
        expr: max by (reason) (gpubus_waiting_pods) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Pods have been waiting for half an hour ({{ $labels.reason }})"
          description: "`gpubus explain NS/POD` says what would make one fit."

  # dcgm-exporter measures cards, not pods: each pod of a shared card shows the whole card's figure.
  - name: gpubus.pods
    rules:
      - record: gpubus:pod_card:held
        expr: group by (pod_namespace, pod_name, node, uuid) (gpubus_pod_card_memory_bytes)
      - record: gpubus:pod_card:utilization_ratio
        expr: |
          gpubus:pod_card:held * on (uuid) group_left ()
          max by (uuid) (label_replace(DCGM_FI_DEV_GPU_UTIL, "uuid", "$1", "UUID", "(.+)")) / 100
      # A card's series repeat for each of its pods, and are separate for each MIG instance.
      - record: gpubus:pod_card:used_memory_bytes
        expr: |
          gpubus:pod_card:held * on (uuid) group_left ()
          sum by (uuid) (
            max by (uuid, GPU_I_ID) (label_replace(DCGM_FI_DEV_FB_USED, "uuid", "$1", "UUID", "(.+)"))
          ) * 1048576
      - record: gpubus:pod_card:power_watts
        expr: |
          gpubus:pod_card:held * on (uuid) group_left ()
          max by (uuid) (label_replace(DCGM_FI_DEV_POWER_USAGE, "uuid", "$1", "UUID", "(.+)"))
