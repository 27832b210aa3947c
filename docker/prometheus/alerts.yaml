# One scrape job is one run. Each alert keeps only the `job` label, plus `rank` if it is about one rank.
groups:
  - name: stoker
    rules:
      - alert: Starved
        expr: max by (job) (rate(trainer_data_wait_seconds_total[30s])) > 0.2
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: Ranks wait for data {{ $value | humanizePercentage }} of the time.
          description: "`stoker status` says whether loaders, permits or the network fall short."

      - alert: Stalled
        expr: max by (job) (changes(trainer_steps_total[1m])) == 0
        for: 4m
        labels:
          severity: critical
        annotations:
          summary: No step has finished for five minutes.
          description: Unless the run is validating, train.log will say which rank waits for what.

      # `x != x` tests for NaN. fp16 loss scaling skips a step now and then, but never most of them.
      - alert: LossNotFinite
        expr: >-
          count by (job) (
            trainer_loss != trainer_loss
            or abs(trainer_loss) == Inf
            or rate(trainer_skipped_steps_total[1m]) > 0.5 * rate(trainer_steps_total[1m])
          )
        for: 30s
        labels:
          severity: critical
        annotations:
          summary: The loss is not finite, or most steps are skipped for their gradients.
          description: Resume from a checkpoint with a lower --optim.lr, or look at the data.

      - alert: CheckpointStale
        expr: time() - max by (job) ({__name__=~"trainer_(checkpoint|start)_timestamp_seconds"}) > 3600
        labels:
          severity: warning
        annotations:
          summary: A crash now would lose {{ $value | humanizeDuration }} of training.
          description: Lower --checkpoint.every, or look for a slow disk.

      - alert: LoadersLost
        expr: min by (job) (trainer_loaders / max_over_time(trainer_loaders[10m])) <= 0.75
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: Ranks reach only {{ $value | humanizePercentage }} of the loaders that they had.
          description: No batch is lost, but the run may starve. Look at the loader hosts' logs.

      - alert: Straggler
        expr: >-
          sum by (job, rank) (rate(trainer_phase_seconds_total{phase=~"forward|backward|update"}[1m]))
          - on (job) group_left
          quantile by (job) (
            0.5, sum by (job, rank) (rate(trainer_phase_seconds_total{phase=~"forward|backward|update"}[1m]))
          ) > 0.1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: The other ranks wait for rank {{ $labels.rank }}.
          description: Check its device and its host, and that --batch.per_step is a multiple of the ranks.
