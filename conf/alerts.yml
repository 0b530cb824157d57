# Example Prometheus alert rules; list this file under `rule_files`. Adjust the thresholds.
# Every node reports on the whole broker, so the rules take the maximum over a job's targets.
groups:
  - name: hoofbeat
    rules:
      - alert: HoofbeatDown
        expr: up{job="hoofbeat"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped"}

      - alert: HoofbeatLostRedis
        expr: hoofbeat_redis_up == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot use Redis"}

      - alert: HoofbeatRedisNearlyFull
        expr: max by (job) (hoofbeat_redis_memory_bytes / (hoofbeat_redis_max_memory_bytes > 0)) > 0.6
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Redis is {{ $value | humanizePercentage }} full, and refuses its largest queue from 72%"}

      - alert: HoofbeatWarning
        expr: max by (job, name) (hoofbeat_warning) > 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The broker warns of {{ $labels.name }}; /healthz and its log say more"}

      - alert: HoofbeatNodeSilent
        expr: max by (job) (hoofbeat_nodes{state="silent"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A node holds a lease and does not answer"}

      - alert: HoofbeatQueueHasNoConsumer
        expr: |
          max by (job, queue) (hoofbeat_queue_messages{state="ready"}) > 0
          and max by (job, queue) (hoofbeat_queue_consumers) == 0
          and max by (job, queue) (hoofbeat_queue_dead_letters) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} messages wait in {{ $labels.queue }}, and nobody consumes it"}

      - alert: HoofbeatQueueIsBehind
        expr: |
          max by (job, queue) (hoofbeat_queue_oldest_age_seconds) > 600
          and max by (job, queue) (hoofbeat_queue_consumers) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The next message in {{ $labels.queue }} is {{ $value | humanizeDuration }} old"}

      - alert: HoofbeatMessageHeldTooLong
        expr: max by (job, queue) (hoofbeat_queue_oldest_pending_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A message of {{ $labels.queue }} has been held for {{ $value | humanizeDuration }}; see `hoofbeat holders`"}

      - alert: HoofbeatDurableHeldTooLong
        expr: max by (job, durable) (hoofbeat_durable_oldest_pending_seconds) > 300
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "A message of /durable/{{ $labels.durable }} has been held for {{ $value | humanizeDuration }}"}

      - alert: HoofbeatDurableIsBehind
        expr: max by (job, durable) (hoofbeat_durable_oldest_age_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The next message of /durable/{{ $labels.durable }} is {{ $value | humanizeDuration }} old"}

      - alert: HoofbeatDeadLetters
        expr: max by (job) (increase(hoofbeat_events_total{event=~"dead_lettered|expired_to_dead_letters"}[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Messages were dead-lettered; see `hoofbeat dead-letters`"}

      - alert: HoofbeatStreamGroupLags
        expr: max by (job, stream, group) (hoofbeat_stream_group_lag) > 10000
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} is {{ $value }} entries behind {{ $labels.stream }}"}

      - alert: HoofbeatSubscribersLoseMessages
        expr: max by (job, node) (increase(hoofbeat_node_lost_to_lag_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Slow topic subscribers on {{ $labels.node }} have lost messages"}
