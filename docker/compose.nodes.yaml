# Two trainer nodes on one Docker host: a local test of a multi-node run.
#
# docker compose -f docker/compose.yaml -f docker/compose.nodes.yaml up
x-rendezvous: &rendezvous
  PET_NNODES: 2
  PET_RDZV_BACKEND: c10d
  PET_RDZV_ENDPOINT: trainer:29400
  PET_RDZV_ID: stoker
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE: 1 # or a restarted node cannot rejoin the rendezvous

services:
  # With compose.gpu.yaml the nodes need different GPUs, since NCCL refuses two ranks on one.
  trainer:
    environment:
      <<: *rendezvous
      CUDA_VISIBLE_DEVICES: ${STOKER_GPUS_1:-0}
  trainer-2:
    profiles: !reset []
    environment:
      <<: *rendezvous
      CUDA_VISIBLE_DEVICES: ${STOKER_GPUS_2:-1}
