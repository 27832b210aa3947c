"""A rank's device: choosing it, its precision and random numbers, and getting batches onto it."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from loader_workers import StokerError
from loader_workers.plan.global_rng import seed_everything
from loader_workers.protocol.nest import map_tensors
from trainer.config.options import Options
from trainer.ranks.group import NO_TIMEOUT, Group, catch_lost_rank
from trainer.ranks.rendezvous import RankInfo

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose(options: Options, info: RankInfo, gpus: int) -> tuple[torch.device, str]:
    """This rank's device, and the backend that combines gradients."""
    if options.device == "cpu" or not gpus:
        if options.device == "cuda" or options.backend == "nccl":
            what = "--device cuda" if options.device == "cuda" else "--backend nccl"
            raise StokerError(f"{what} needs a GPU, and {'--device is cpu' if gpus else 'torch finds none'}")
        return torch.device("cpu"), "gloo"
    if info.local_size > gpus and options.backend != "gloo":
        raise StokerError(
            f"this host has {info.local_size} ranks but {gpus} GPUs, and NCCL needs one GPU for each; "
            f"use --nproc_per_node={gpus}, or --backend gloo to let ranks share"
        )
    return torch.device("cuda", info.local_rank % gpus), "gloo" if options.backend == "gloo" else "nccl"


class Device:
    def __init__(self, options: Options, info: RankInfo) -> None:
        self.torch, self.backend = choose(options, info, torch.cuda.device_count())
        self.cuda = self.torch.type == "cuda"
        self._dtype = _AUTOCAST.get(options.precision)
        if options.threads:
            torch.set_num_threads(options.threads)
        if options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.cuda:
            torch.cuda.set_device(self.torch)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
                options.precision != "fp32"
            )
            self._copy_stream = torch.cuda.Stream()
            self._copying: deque[tuple[torch.cuda.Event, Any]] = deque()

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.cuda else "CPU"

    def connect(self, group: Group) -> None:
        """Start torch's default process group, which gradients and a job's own collectives use."""
        with catch_lost_rank():
            dist.init_process_group(
                self.backend,
                store=dist.PrefixStore("device", group.store),
                rank=group.rank,
                world_size=group.size,
                timeout=NO_TIMEOUT,
                device_id=self.torch if self.backend == "nccl" else None,
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch.type, self._dtype) if self._dtype else nullcontext()

    def seed(self, seed: int) -> None:
        seed_everything(seed)
        if self.cuda:
            torch.cuda.default_generators[self.torch.index].manual_seed(seed)

    def move(self, nest: Any) -> Any:
        """A nest with its tensors on this device."""
        return map_tensors(lambda tensor: tensor.to(self.torch), nest)

    def pin(self, memory: np.ndarray) -> Callable[[], None]:
        """Page-lock a slot, so that copies from it overlap with computation."""
        address, runtime = memory.ctypes.data, torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(address, memory.nbytes, 0)))

        def unpin() -> None:
            self._copy_stream.synchronize()
            runtime.cudaHostUnregister(address)

        return unpin

    def send(self, batch: Any) -> Callable[[], Any]:
        """Start copying a batch to the device. Calling the result hands the copy to the current stream."""
        if not self.cuda:
            return lambda: batch
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()
        with torch.cuda.stream(self._copy_stream):
            copy = map_tensors(lambda tensor: tensor.to(self.torch, non_blocking=True), batch)
        done = self._copy_stream.record_event()
        self._copying.append((done, batch))  # keeps its slot from being reused during the copy

        def receive() -> Any:
            stream = torch.cuda.current_stream()
            stream.wait_event(done)
            # The allocator must know that memory from the copy stream is in use on this one.
            map_tensors(lambda tensor: tensor.record_stream(stream), copy)
            return copy

        return receive

    def read_later(self, values: torch.Tensor) -> Callable[[], list[float]]:
        """Start copying numbers to the host. Calling the result waits only for the work queued until now."""
        if not self.cuda:
            return values.tolist
        host = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
        done = torch.cuda.current_stream().record_event()

        def read() -> list[float]:
            done.synchronize()
            return host.tolist()

        return read
