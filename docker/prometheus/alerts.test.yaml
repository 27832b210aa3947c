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

  - name: losing loaders counts, but a quick replacement, scaling down or never having any does not
    interval: 10s
    input_series:
      - { series: 'trainer_loaders{job="ill", rank="0"}', values: 8 8 4+0x10 }
      - { series: 'trainer_loaders{job="well", rank="0"}', values: 8+0x7 4 8+0x5 }
      - { series: 'trainer_loaders{job="in-process", rank="0"}', values: 0+0x12 }
      - { series: 'trainer_loaders{job="scaled-down", rank="0"}', values: 8 8 4+0x10 }
      - { series: 'trainer_loaders{job="none-left", rank="0"}', values: 8 8 0+0x10 }
      - { series: 'trainer_data_wait_seconds_total{job="ill", rank="0"}', values: 0+1x12 }
      - { series: 'trainer_data_wait_seconds_total{job="well", rank="0"}', values: 0+1x12 }
      - { series: 'trainer_data_wait_seconds_total{job="scaled-down", rank="0"}', values: 0+0.1x12 }
    alert_rule_test:
      - eval_time: 80s
        alertname: LoadersLost
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: Ranks reach only 50% of the loaders that they had.
              description: No batch is lost, but the run may starve. Look at the loader hosts' logs.
          - exp_labels: { job: none-left, severity: warning }
            exp_annotations:
              summary: Ranks reach only 0% of the loaders that they had.
              description: No batch is lost, but the run may starve. Look at the loader hosts' logs.

  - name: a fleet that never grows is too small, but one that catches up is not
    interval: 1m
    input_series:
      - { series: 'trainer_missing_loaders{job="ill", rank="0"}', values: 6+0x20 }
      - { series: 'trainer_missing_loaders{job="well", rank="0"}', values: 6+0x9 0+0x10 }
    alert_rule_test:
      - { eval_time: 14m, alertname: TooFewLoaders }
      - eval_time: 16m
        alertname: TooFewLoaders
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: The run has lacked loaders for 15 minutes, and needs about 6 more.
              description: Add loader hosts. Under an autoscaler, look for pending pods or raise maxReplicaCount.

  - name: a slow host is named once for all ranks and across a gap, but one that recovers is not
    interval: 30s
    input_series:
      - { series: 'trainer_host_slowdown{job="ill", rank="0", host="tcp://a:7700"}', values: 20+0x4 stale 20+0x9 }
      - { series: 'trainer_host_slowdown{job="ill", rank="1", host="tcp://a:7700"}', values: _x8 18+0x7 }
      - { series: 'trainer_host_slowdown{job="ill", rank="0", host="tcp://b:7700"}', values: 3+0x4 stale }
    alert_rule_test:
      - { eval_time: 4m, alertname: SlowHost }
      - eval_time: 6m
        alertname: SlowHost
        exp_alerts:
          - exp_labels: { job: ill, host: "tcp://a:7700", severity: warning }
            exp_annotations:
              summary: tcp://a:7700 takes 20.0 times as long as the usual loader host.
              description: Ranks work around it. Look at its CPU, its disk and its neighbours, or replace it.

  - name: steady retries count, but rare ones or one burst do not
    interval: 30s
    input_series:
      - { series: 'trainer_io_retries_total{job="ill", rank="0"}', values: 0+2x14 }
      - { series: 'trainer_io_retries_total{job="ill", rank="1"}', values: 0+2x14 }
      - { series: 'trainer_io_retries_total{job="well", rank="0"}', values: 0+2x14 }
      - { series: 'trainer_io_retries_total{job="burst", rank="0"}', values: 0 500+0x13 }
      - { series: 'trainer_permits_reissued_total{job="ill", rank="0"}', values: 0+50x14 }
      - { series: 'trainer_permits_reissued_total{job="well", rank="0"}', values: 0+4x14 }
      - { series: 'trainer_steps_total{job="ill", rank="0"}', values: 0+25x14 }
      - { series: 'trainer_steps_total{job="well", rank="0"}', values: 0+100x14 }
    alert_rule_test:
      - eval_time: 7m
        alertname: ReadsRetried
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: Loaders retry 8 I/O errors a minute.
              description: An example fails after its last try. Look at the storage; the loaders' logs have the errors.
      - eval_time: 7m
        alertname: PermitsReissued
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: A rank reissues 2 permits a step.
              description: Batches are late or lost. Look for loaders that die or hang, and at the network.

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

  - name: a mirror that stays behind or keeps failing is named, but one that catches up is not
    interval: 1m
    input_series:
      - { series: 'trainer_mirror_lag_seconds{job="ill", rank="0"}', values: 0+60x40 }
      - { series: 'trainer_mirror_lag_seconds{job="well", rank="0"}', values: 0+60x29 0+60x10 }
      - { series: 'trainer_mirror_failing{job="ill", rank="0"}', values: 0 1+0x10 }
      - { series: 'trainer_mirror_failing{job="well", rank="0"}', values: 0 1+0x3 0 1+0x3 }
    alert_rule_test:
      - { eval_time: 29m, alertname: MirrorBehind }
      - eval_time: 35m
        alertname: MirrorBehind
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: The mirror has been behind the run's folder for 35m 0s.
              description: Losing the folder would lose that much more. Look at the store and the link to it.
      - eval_time: 8m
        alertname: MirrorFailing
        exp_alerts:
          - exp_labels: { job: ill, severity: warning }
            exp_annotations:
              summary: Every try at the mirror has failed for five minutes.
              description: Training goes on. `stoker status` has the error.

  - name: a rank that stays silent is named, but one that is soon replaced is not
    interval: 10s
    input_series:
      - { series: 'trainer_frozen_rank{job="ill", rank="0", frozen_rank="2", host="a"}', values: 1+0x12 }
      - { series: 'trainer_frozen_rank{job="well", rank="0", frozen_rank="2", host="a"}', values: 1 1 1 stale }
    alert_rule_test:
      - eval_time: 90s
        alertname: RankFrozen
        exp_alerts:
          - exp_labels: { job: ill, frozen_rank: "2", host: a, severity: critical }
            exp_annotations:
              summary: Rank 2 on a has been silent for a minute.
              description: Its host is down or cut off, or it holds the GIL. The run waits for its stall timeout.

  - name: a replica that has differed is named once, however many ranks tell of it
    interval: 10s
    input_series:
      - { series: 'trainer_replica_differences_total{job="ill", rank="0", differing_rank="1"}', values: 1+0x3 }
      - { series: 'trainer_replica_differences_total{job="ill", rank="1", differing_rank="1"}', values: 1+0x3 }
    alert_rule_test:
      - eval_time: 20s
        alertname: ReplicaDiffered
        exp_alerts:
          - exp_labels: { job: ill, differing_rank: "1", severity: warning }
            exp_annotations:
              summary: The weights of rank 1 have differed from the other ranks'.
              description: The run went back to a good state. train.log names the host; have its device checked.
