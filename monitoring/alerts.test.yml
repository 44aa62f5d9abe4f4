# Run with `promtool test rules alerts.test.yml`.
rule_files: [alerts.yml]

tests:
  - name: a calm application raises no alert
    interval: 1m
    input_series:
      - {series: 'up{job="anabranch", instance="a"}', values: 1x60}
      - {series: 'up{job="other", instance="x"}', values: 0x60}
      - {series: 'anabranch_ready{job="anabranch", instance="a"}', values: 0 0 1x58}
      - {series: 'anabranch_troubles{job="anabranch", instance="a"}', values: 0x43 1 0x15}
      - {series: 'anabranch_rejected_files{job="anabranch", instance="a"}', values: 0x60}
      - {series: 'anabranch_generation{job="anabranch", instance="a"}', values: 1+1x5 6x54}
      - {series: 'anabranch_workers{job="anabranch", instance="a"}', values: 2x60}
      - {series: 'anabranch_worker_seconds_total{job="anabranch", instance="a", topology="t"}', values: 0+100x60}
      - {series: 'anabranch_topology_state{job="anabranch", instance="a", topology="t", state="running"}', values: 1x60}
      - {series: 'anabranch_topology_paused{job="anabranch", instance="a", topology="t"}', values: 0x60}
      - {series: 'anabranch_lag_seconds{job="anabranch", instance="a", topology="t"}', values: 20x60}
      - {series: 'anabranch_records_in_total{job="anabranch", instance="a", topology="t"}', values: 0+1000x60}
      - {series: 'anabranch_late_records_total{job="anabranch", instance="a", topology="t"}', values: 0+5x60}
      # The instance restarts, and its counter falls.
      - {series: 'anabranch_dead_letters_total{job="anabranch", instance="a", topology="t"}', values: 7x39 0x20}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 60m, exp_samples: []}

  - name: instances go down, one and then all
    interval: 1m
    input_series:
      - {series: 'up{job="anabranch", instance="a"}', values: 1 0x30}
      - {series: 'up{job="anabranch", instance="b"}', values: 1x9 0x20}
      - {series: 'anabranch_ready{job="anabranch", instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - alertname: AnabranchInstanceDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: anabranch, instance: a}
            exp_annotations: {summary: a cannot be scraped.}
      - {alertname: AnabranchApplicationDown, eval_time: 9m}
      - alertname: AnabranchApplicationDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: anabranch}
            exp_annotations: {summary: No instance of anabranch can be scraped.}
      - alertname: AnabranchAbsent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No instance of anabranch reports metrics.}

  - name: an instance has every kind of trouble
    interval: 1m
    input_series:
      - {series: 'anabranch_ready{job="j", instance="a"}', values: 0x60}
      - {series: 'anabranch_troubles{job="j", instance="a"}', values: 1x60}
      - {series: 'anabranch_attention{job="j", instance="a", kind="stuck"}', values: 1x60}
      - {series: 'anabranch_rejected_files{job="j", instance="a"}', values: 1x60}
      - {series: 'anabranch_rejected_files{job="j", instance="b"}', values: 1x60}
      - {series: 'anabranch_generation{job="j", instance="a"}', values: 1+1x60}
      - {series: 'anabranch_workers{job="j", instance="a"}', values: 2x60}
      - {series: 'anabranch_worker_seconds_total{job="j", instance="a", topology="t"}', values: 0+60x60}
      - {series: 'anabranch_worker_seconds_total{job="j", instance="a", topology="u"}', values: 0+54x60}
    alert_rule_test:
      - alertname: AnabranchInstanceNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations: {summary: a has a worker that is not in the group.}
      - alertname: AnabranchInstanceInTrouble
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations: {summary: a cannot work. `anabranch status` says why.}
      - {alertname: AnabranchTopologyStuck, eval_time: 30m}
      - alertname: AnabranchFileRejected
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations: {summary: A topology file of j was rejected. `anabranch status` says why.}
      - alertname: AnabranchWorkersSaturated
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a}
            exp_annotations: {summary: The workers of a are 95% busy.}
      - alertname: AnabranchKeepsRebalancing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, job: j}
            exp_annotations: {summary: j keeps rebalancing.}

  - name: a topology that lags has one alert, which names the cause
    interval: 1m
    input_series:
      # The failed task moves to another instance, which must not start the alert's wait again.
      - {series: 'anabranch_attention{job="j", instance="a", topology="failed", kind="failed"}', values: 1x8 stale}
      - {series: 'anabranch_attention{job="j", instance="b", topology="failed", kind="failed"}', values: _x9 1x20}
      - {series: 'anabranch_attention{job="j", instance="a", topology="stuck", kind="stuck"}', values: 1x20}
      - {series: 'anabranch_attention{job="j", instance="a", topology="slow", kind="lagging"}', values: 1x20}
      - {series: 'anabranch_topology_paused{job="j", instance="a", topology="paused"}', values: 1x250}
      - {series: 'anabranch_topology_paused{job="j", instance="a", topology="slow"}', values: 0x250}
      - {series: 'anabranch_lag_seconds{job="j", instance="a", topology="failed"}', values: 600x20}
      - {series: 'anabranch_lag_seconds{job="j", instance="a", topology="stuck"}', values: 600x20}
      - {series: 'anabranch_lag_seconds{job="j", instance="a", topology="paused"}', values: 600x20}
      - {series: 'anabranch_lag_seconds{job="j", instance="a", topology="slow"}', values: 600x20}
      - {series: 'anabranch_lag_seconds{job="j", instance="b", topology="slow"}', values: 400x20}
    alert_rule_test:
      - alertname: AnabranchTopologyFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topology: failed}
            exp_annotations: {summary: A task or the rebuild of failed has stopped. `anabranch status failed` says why.}
      - alertname: AnabranchTopologyStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, topology: stuck}
            exp_annotations: {summary: stuck is stuck. `anabranch status stuck` says why.}
      - alertname: AnabranchTopologyLagging
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topology: slow}
            exp_annotations: {summary: slow is 10m 0s behind its input.}
      - {alertname: AnabranchTopologyLeftPaused, eval_time: 3h}
      - alertname: AnabranchTopologyLeftPaused
        eval_time: 4h5m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topology: paused}
            exp_annotations: {summary: paused has been paused for four hours.}

  - name: a topology waits, or sets records aside
    interval: 1m
    input_series:
      - {series: 'anabranch_topology_state{job="j", instance="a", topology="w", state="waiting"}', values: 1x40}
      - {series: 'anabranch_dead_letters_total{job="j", instance="a", topology="t"}', values: 0x4 1x40}
      - {series: 'anabranch_records_in_total{job="j", instance="a", topology="t"}', values: 0+1000x40}
      - {series: 'anabranch_late_records_total{job="j", instance="a", topology="t"}', values: 0+50x40}
    alert_rule_test:
      - alertname: AnabranchTopologyWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topology: w}
            exp_annotations: {summary: "w waits for a topic, a schema or its file."}
      - alertname: AnabranchDeadLetters
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topology: t}
            exp_annotations: {summary: t has written dead letters in the last 15 minutes.}
      - {alertname: AnabranchDeadLetters, eval_time: 25m}
      - alertname: AnabranchLateRecords
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, topology: t}
            exp_annotations: {summary: 5% of the records that t reads are late.}
