"""torch's global choices of CUDA kernels, for TensorFloat-32 and attention. A job's own settings win."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loader_workers import StokerError


def disable_cudnn_attention() -> None:
    """Call this before the job is imported, so that the job can turn cuDNN's attention on again.

    torch prefers cuDNN on Hopper and later GPUs, but cuDNN builds a plan for each new shape, which takes
    longer than many steps. Switching only when shapes vary would make the kernel depend on what the process
    has seen, and a resumed run would differ.
    """
    cuda = torch.backends.cuda
    if cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled():
        cuda.enable_cudnn_sdp(False)


def set_tf32(precision: str) -> None:
    """Call this after the job has made its own settings. Only settings at torch's default are changed.

    This reads `fp32_precision`, since reading `allow_tf32` raises once `fp32_precision` has been set. It
    writes `allow_tf32`, which sets both, so that other code can still read either.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    if precision == "tf32" and matmul.fp32_precision == "ieee":
        raise StokerError("--precision tf32 would have no effect: the job turns TensorFloat-32 off itself")
    if precision != "fp32":
        if matmul.fp32_precision == "none":
            matmul.allow_tf32 = True
        return
    job_wants_it = "tf32" in (matmul.fp32_precision, cudnn.fp32_precision)
    if not job_wants_it and cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "tf32":
        cudnn.allow_tf32 = False


@contextmanager
def kernel_settings_restored() -> Iterator[None]:
    """Undo what this module and `Device` set, so that one run in a process does not shape the next."""
    cudnn: Any = torch.backends.cudnn
    threads, attention = torch.get_num_threads(), torch.backends.cuda.cudnn_sdp_enabled()
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    precisions = {one: one.fp32_precision for one in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)}
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cuda.enable_cudnn_sdp(attention)
        if torch.are_deterministic_algorithms_enabled() != deterministic or warn_only:
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        for holder, precision in precisions.items():
            if holder.fp32_precision != precision:
                # Set the precision in both ways, or reading `allow_tf32` would raise.
                (holder if holder is torch.backends.cuda.matmul else cudnn).allow_tf32 = precision == "tf32"
                holder.fp32_precision = precision
