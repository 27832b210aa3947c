# docker build -f docker/Dockerfile -t stoker:cpu .
# docker build -f docker/Dockerfile -t stoker:cuda --build-arg VARIANT=cuda .
ARG VARIANT=cpu

FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d AS base
ENV PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# --compile needs a C++ compiler. Debian drops old versions of a package, so a pin would break the build.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0

# torch's usual wheels bring CUDA 13.0 and NCCL with them. The NVIDIA runtime adds the host's driver, and
# refuses to start the container if that is older than 580, the first for CUDA 13.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0"
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
# Without libibverbs and the adapters' providers, NCCL falls back from InfiniBand and RoCE to TCP.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.13.0

# hadolint ignore=DL3006
FROM ${VARIANT}
WORKDIR /usr/src/stoker

# Install the dependencies before copying the code, so that this layer stays cached when the code changes.
ARG EXTRAS=translation,images
COPY pyproject.toml requirements-dev.txt ./
# hadolint ignore=DL3013
RUN touch README.md && pip install --no-cache-dir --constraint requirements-dev.txt ".[$EXTRAS]"

COPY LICENSE README.md ./
COPY launch launch
COPY loader_workers loader_workers
COPY trainer trainer
RUN pip install --no-cache-dir --no-deps --force-reinstall .

# A new named volume takes its owner from the folder that it is mounted on.
RUN useradd --create-home --uid 1000 stoker \
    && install --directory --owner stoker --group stoker /job /runs /keys/all /keys/trainer /keys/loader
USER 1000:1000
WORKDIR /job
CMD ["torchrun", "-m", "trainer.main", "--out", "/runs/default"]
