"""What a parent does once, so that no rank that it forks has to. None of it may touch CUDA."""

import importlib
import os

from trainer.config.resolve import shared_parser

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


def preload() -> None:
    # With this variable, `torch.cuda.is_available()` leaves the driver alone, whichever module calls it.
    before, os.environ[_ASK_NVML] = os.environ.get(_ASK_NVML), "1"
    importlib.import_module("torch._dynamo")  # which torch's optimizers import, and which takes seconds
    if before is None:
        del os.environ[_ASK_NVML]
    else:
        os.environ[_ASK_NVML] = before
    shared_parser().parse({})
