"""What transformers' models tell about themselves, and two of its checks. Nothing here imports it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


def block_class_names(model: nn.Module) -> set[str]:
    """The classes that transformers never splits between devices, such as a decoder layer."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def is_gpt2_linear(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def hide_fsdp_from_generate(model: nn.Module) -> None:
    """Otherwise `generate` would all-reduce for each token, and hang unless all ranks generate."""
    for module in model.modules():
        if hasattr(type(module), "generate"):
            vars(module).pop("_is_fsdp_managed_module", None)


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """transformers picks other attention kernels while a CUDA graph is captured. Have it always pick them."""
    functions = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    before = functions.get("is_cuda_stream_capturing")
    if before:
        functions["is_cuda_stream_capturing"] = _always
    try:
        yield
    finally:
        if before:
            functions["is_cuda_stream_capturing"] = before


def _always() -> bool:
    return True
