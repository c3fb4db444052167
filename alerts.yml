# Prometheus alert rules. docs/troubleshooting.md has the cause and the cure of each.
groups:
  - name: brainztableinator
    rules:
      - alert: BrainztableinatorDown
        expr: absent(brainztableinator_consumer_healthy)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No instance of brainztableinator answers.
      - alert: BrainztableinatorConsumerUnhealthy
        expr: brainztableinator_consumer_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.type }} consumer is unhealthy. `brainztableinator status` says why."
      - alert: BrainztableinatorDependencyDown
        expr: brainztableinator_dependency_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.type }} consumer cannot use the {{ $labels.dependency }}."
      - alert: BrainztableinatorBacklogNotMoving
        expr: >
          min_over_time(brainztableinator_backlog_messages[10m]) > 0
          and sum without (outcome) (increase(brainztableinator_records_total[10m])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.type }} are waiting and none is being stored."
      - alert: BrainztableinatorRestarting
        expr: sum without (reason) (increase(brainztableinator_restarts_total{reason!="requested"}[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.type }} consumer keeps restarting."
      - alert: BrainztableinatorDeadLetters
        expr: brainztableinator_dead_letter_queue_messages > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.type }} were refused. `brainztableinator dlq list` says why."
      - alert: BrainztableinatorShortfall
        expr: brainztableinator_import_shortfall_records > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} announced {{ $labels.type }} never arrived. Publish the dump again."
      - alert: BrainztableinatorMirrorBehind
        # Full dumps are at most four days apart, and take up to a day to appear and to load.
        expr: brainztableinator_lag_seconds > 6 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.type }} are {{ $value | humanizeDuration }} behind MusicBrainz."
