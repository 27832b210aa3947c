# One scrape job is one run. Each alert keeps only the `job` label, plus those of a rank or host that it names.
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

      - alert: RankFrozen
        expr: max by (job, frozen_rank, host) (trainer_frozen_rank)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.frozen_rank }} on {{ $labels.host }} has been silent for a minute.
          description: Its host is down or cut off, or it holds the GIL. The run waits for its stall timeout.

      # The counter has no series until a rank has differed, so `increase` would miss the first time.
      - alert: ReplicaDiffered
        expr: max by (job, differing_rank) (trainer_replica_differences_total)
        labels:
          severity: warning
        annotations:
          summary: The weights of rank {{ $labels.differing_rank }} have differed from the other ranks'.
          description: The run went back to a good state. train.log names the host; have its device checked.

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

      - alert: MirrorBehind
        expr: max by (job) (trainer_mirror_lag_seconds) > 1800
        labels:
          severity: warning
        annotations:
          summary: The mirror has been behind the run's folder for {{ $value | humanizeDuration }}.
          description: Losing the folder would lose that much more. Look at the store and the link to it.

      - alert: MirrorFailing
        expr: max by (job) (trainer_mirror_failing) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Every try at the mirror has failed for five minutes.
          description: Training goes on. `stoker status` has the error.

      # A fleet that shrinks on purpose leaves no rank waiting, and none without a loader.
      - alert: LoadersLost
        expr: >-
          min by (job) (trainer_loaders / max_over_time(trainer_loaders[10m])) <= 0.75
          and on (job) (rate(trainer_data_wait_seconds_total[30s]) > 0.05 or trainer_loaders == 0)
        for: 30s
        labels:
          severity: warning
        annotations:
          summary: Ranks reach only {{ $value | humanizePercentage }} of the loaders that they had.
          description: No batch is lost, but the run may starve. Look at the loader hosts' logs.

      - alert: TooFewLoaders
        expr: max by (job) (trainer_missing_loaders) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The run has lacked loaders for 15 minutes, and needs about {{ $value }} more.
          description: Add loader hosts. Under an autoscaler, look for pending pods or raise maxReplicaCount.

      # The window bridges the moments in which no rank finds the host slow.
      - alert: SlowHost
        expr: max by (job, host) (max_over_time(trainer_host_slowdown[1m]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.host }} takes {{ $value | printf "%.1f" }} times as long as the usual loader host.'
          description: Ranks work around it. Look at its CPU, its disk and its neighbours, or replace it.

      - alert: ReadsRetried
        expr: 60 * sum by (job) (rate(trainer_io_retries_total[1m])) > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Loaders retry {{ $value | humanize }} I/O errors a minute.
          description: An example fails after its last try. Look at the storage; the loaders' logs have the errors.

      - alert: PermitsReissued
        expr: >-
          sum by (job) (rate(trainer_permits_reissued_total[1m]))
          / (sum by (job) (rate(trainer_steps_total[1m])) > 0) > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A rank reissues {{ $value | humanize }} permits a step.
          description: Batches are late or lost. Look for loaders that die or hang, and at the network.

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
