# Prometheus alert rules for anabranch. docs/monitoring.md says what to do about each alert.
# They expect one scrape job for each application, with `anabranch` in its name.
groups:
  - name: anabranch-instances
    rules:
      - alert: AnabranchAbsent
        expr: absent(anabranch_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No instance of anabranch reports metrics.

      - alert: AnabranchInstanceDown
        expr: up{job=~".*anabranch.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: AnabranchApplicationDown
        expr: max by (job) (up{job=~".*anabranch.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No instance of {{ $labels.job }} can be scraped.

      - alert: AnabranchInstanceNotReady
        expr: anabranch_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a worker that is not in the group."

      - alert: AnabranchInstanceInTrouble
        expr: anabranch_troubles > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot work. `anabranch status` says why."

      - alert: AnabranchFileRejected
        expr: max by (job) (anabranch_rejected_files) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A topology file of {{ $labels.job }} was rejected. `anabranch status` says why.

      - alert: AnabranchWorkersSaturated
        expr: >-
          sum by (job, instance) (rate(anabranch_worker_seconds_total[5m]))
          / sum by (job, instance) (anabranch_workers) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $labels.instance }} are {{ $value | humanizePercentage }} busy.

      - alert: AnabranchKeepsRebalancing
        expr: max by (job) (changes(anabranch_generation[10m])) > 3
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} keeps rebalancing."

  - name: anabranch-topologies
    rules:
      - alert: AnabranchTopologyFailed
        expr: max by (job, topology) (anabranch_attention{kind="failed"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A task or the rebuild of {{ $labels.topology }} has stopped. `anabranch status {{ $labels.topology }}` says why.

      - alert: AnabranchTopologyStuck
        expr: max by (job, topology) (anabranch_attention{kind="stuck", topology!=""})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topology }} is stuck. `anabranch status {{ $labels.topology }}` says why."

      # A topology that is paused, failed or stuck lags too, and has an alert of its own.
      - alert: AnabranchTopologyLagging
        expr: >-
          max by (job, topology) (anabranch_lag_seconds) > 300
          unless on (job, topology) anabranch_topology_paused == 1
          unless on (job, topology) anabranch_attention{kind=~"failed|stuck"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topology }} is {{ $value | humanizeDuration }} behind its input."

      - alert: AnabranchTopologyWaiting
        expr: max by (job, topology) (anabranch_topology_state{state=~"waiting|parked"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topology }} waits for a topic, a schema or its file."

      - alert: AnabranchTopologyLeftPaused
        expr: max by (job, topology) (anabranch_topology_paused) == 1
        for: 4h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topology }} has been paused for four hours."

      - alert: AnabranchDeadLetters
        expr: sum by (job, topology) (increase(anabranch_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.topology }} has written dead letters in the last 15 minutes."

      - alert: AnabranchLateRecords
        expr: >-
          sum by (job, topology) (rate(anabranch_late_records_total[10m]))
          / sum by (job, topology) (rate(anabranch_records_in_total[10m])) > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the records that {{ $labels.topology }} reads are late."
