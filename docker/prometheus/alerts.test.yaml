# promtool test rules docker/prometheus/alerts.test.yaml
#
# Each case has a run that should fire the alert (job "ill") and one just short of the threshold (job "well").
rule_files: [alerts.yaml]
evaluation_interval: 10s

tests:
  - name: one hungry rank starves a run, but a short wait does not
    interval: 10s
    input_series:
      - { series: 'trainer_data_wait_seconds_total{job="ill", rank="0"}', values: 0+0x20 }
      - { series: 'trainer_data_wait_seconds_total{job="ill", rank="1"}', values: 0+4x20 }
      - { series: 'trainer_data_wait_seconds_total{job="well", rank="0"}', values: 0+1x20 }
    alert_rule_test:
      - { eval_time: 20s, alertname: Starved }
      - eval_time: 2m
        alertname: Starved
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: Ranks wait for data 40% of the time.
              description: "`stoker status` says whether loaders, permits or the network fall short."

  - name: a run that stands still is stalled, but a slow or finished one is not
    interval: 30s
    input_series:
      - { series: 'trainer_steps_total{job="ill", rank="0"}', values: 0 10 20+0x20 }
      - { series: 'trainer_steps_total{job="well", rank="0"}', values: 0+0x6 1+0x6 2+0x6 }
      - { series: 'trainer_steps_total{job="finished", rank="0"}', values: 0 10 20 20 stale }
    alert_rule_test:
      - { eval_time: 4m, alertname: Stalled }
      - eval_time: 7m
        alertname: Stalled
        exp_alerts:
          - exp_labels: { job: ill, severity: critical }
            exp_annotations:
              summary: No step has finished for five minutes.
              description: Unless the run is validating, train.log will say which rank waits for what.

  - name: NaN, infinity and skipping most steps are caught, but a rare skip is not
    interval: 30s
    input_series:
      - { series: 'trainer_loss{job="nan", rank="0"}', values: 2 NaN NaN NaN NaN }
      - { series: 'trainer_loss{job="infinite", rank="0"}', values: 2 -Inf -Inf -Inf -Inf }
      - { series: 'trainer_steps_total{job="skipping", rank="0"}', values: 0+100x4 }
      - { series: 'trainer_skipped_steps_total{job="skipping", rank="0"}', values: 0+90x4 }
      - { series: 'trainer_loss{job="well", rank="0"}', values: 2+0x4 }
      - { series: 'trainer_steps_total{job="well", rank="0"}', values: 0+100x4 }
      - { series: 'trainer_skipped_steps_total{job="well", rank="0"}', values: 0+1x4 }
    alert_rule_test:
      - eval_time: 2m
        alertname: LossNotFinite
        exp_alerts:
          - exp_labels: { job: nan, severity: critical }
            exp_annotations: &not-finite
              summary: The loss is not finite, or most steps are skipped for their gradients.
              description: Resume from a checkpoint with a lower --optim.lr, or look at the data.
          - exp_labels: { job: infinite, severity: critical }
            exp_annotations: *not-finite
          - exp_labels: { job: skipping, severity: critical }
            exp_annotations: *not-finite

  - name: age counts from the last checkpoint or the start, whichever is later
    interval: 1m
    input_series:
      - { series: 'trainer_start_timestamp_seconds{job="ill", rank="0"}', values: 0+0x90 }
      - { series: 'trainer_checkpoint_timestamp_seconds{job="ill", rank="0"}', values: 600+0x90 }
      - { series: 'trainer_start_timestamp_seconds{job="well", rank="0"}', values: 0+0x90 }
      - { series: 'trainer_checkpoint_timestamp_seconds{job="well", rank="0"}', values: 0+0x49 3000+0x40 }
      - { series: 'trainer_start_timestamp_seconds{job="resumed", rank="0"}', values: _x49 3000+0x40 }
      - { series: 'trainer_checkpoint_timestamp_seconds{job="resumed", rank="0"}', values: _x49 0+0x40 }
    alert_rule_test:
      - { eval_time: 65m, alertname: CheckpointStale }
      - eval_time: 80m
        alertname: CheckpointStale
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: A crash now would lose 1h 10m 0s of training.
              description: Lower --checkpoint.every, or look for a slow disk.

  - name: losing half of the loaders counts, but a quick replacement or having none does not
    interval: 10s
    input_series:
      - { series: 'trainer_loaders{job="ill", rank="0"}', values: 8 8 4+0x10 }
      - { series: 'trainer_loaders{job="well", rank="0"}', values: 8+0x7 4 8+0x5 }
      - { series: 'trainer_loaders{job="in-process", rank="0"}', values: 0+0x12 }
    alert_rule_test:
      - eval_time: 80s
        alertname: LoadersLost
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: Ranks reach only 50% of the loaders that they had.
              description: No batch is lost, but the run may starve. Look at the loader hosts' logs.

  - name: the rank that computes longest is named, and not those that wait for it
    interval: 10s
    input_series:
      - { series: 'trainer_phase_seconds_total{job="ill", rank="0", phase="forward"}', values: 0+5x30 }
      - { series: 'trainer_phase_seconds_total{job="ill", rank="0", phase="reduce"}', values: 0+5x30 }
      - { series: 'trainer_phase_seconds_total{job="ill", rank="1", phase="forward"}', values: 0+4x30 }
      - { series: 'trainer_phase_seconds_total{job="ill", rank="1", phase="backward"}', values: 0+5x30 }
      - { series: 'trainer_phase_seconds_total{job="well", rank="0", phase="forward"}', values: 0+8x30 }
      - { series: 'trainer_phase_seconds_total{job="well", rank="1", phase="forward"}', values: 0+9x30 }
    alert_rule_test:
      - eval_time: 4m
        alertname: Straggler
        exp_alerts:
          - exp_labels: { job: ill, rank: "1", severity: warning }
            exp_annotations:
              summary: The other ranks wait for rank 1.
              description: Check its device and its host, and that --batch.per_step is a multiple of the ranks.
