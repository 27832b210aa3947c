name: tests.jobs.released:from_files
job:
  train:
  - a
  - b
  weights:
  - 1.0
  - 0.37
out: run
resume: first
init: null
steps: 10
epochs: null
seed: 0
parallel: ddp
precision: fp32
compile: false
deterministic: false
device: auto
backend: auto
threads: 1
stall_timeout_seconds: 600.0
keys: null
insecure: false
batch:
  size: 4
  tokens: null
  per_step: 2
  pool: 16384
queue:
  size: null
loaders:
  local: 0
  connect: null
  wait_seconds: 300.0
  reissue_seconds: 5.0
  hang_seconds: 30.0
  skip_examples: 0
optim:
  lr: 0.02
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  clip: null
  schedule: cosine
  warmup: 2
  floor: null
  decay: null
  decay_every: null
  plateau_patience: null
average:
  decay: 0.9
valid:
  every: 1000
  metric: loss
  mode: min
  patience: null
  patience_after: 0
  at_start: false
checkpoint:
  every: 1000
  keep: 3
  milestone: 0
report:
  every: 50
  tensorboard: false
  wandb: null
metrics:
  port: null
  host: 127.0.0.1
