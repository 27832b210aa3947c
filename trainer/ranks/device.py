"""A rank's device: choosing it, its precision and random numbers, and moving values to and from it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from loader_workers import StokerError
from loader_workers.client.device_copy import copier_for, side_stream
from loader_workers.protocol.nest import map_tensors
from loader_workers.randomness.global_rng import seed_everything, undisturbed
from trainer.options import RunOptions
from trainer.ranks.kernels import set_tf32
from trainer.ranks.rendezvous import RankInfo

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_AUTOCAST = nullcontext()


def choose(options: RunOptions, info: RankInfo, gpus: int) -> tuple[torch.device, str]:
    """This rank's device, and the backend that combines gradients."""
    if options.device == "cpu" or not gpus:
        wishes = {
            "--device cuda": options.device == "cuda",
            "--backend nccl": options.backend == "nccl",
            "--cuda_graphs true": options.cuda_graphs,
        }
        for what in filter(wishes.get, wishes):
            raise StokerError(f"{what} needs a GPU, and {'--device is cpu' if gpus else 'torch finds none'}")
        return torch.device("cpu"), "gloo"
    if info.local_size > gpus and options.backend != "gloo":
        raise StokerError(
            f"this host has {info.local_size} ranks but {gpus} GPUs, and NCCL needs one GPU for each; "
            f"use --nproc_per_node={gpus}, or --backend gloo to let ranks share"
        )
    return torch.device("cuda", info.local_rank % gpus), "gloo" if options.backend == "gloo" else "nccl"


class Device:
    def __init__(self, options: RunOptions, info: RankInfo) -> None:
        self.torch, self.backend = choose(options, info, torch.cuda.device_count())
        self.cuda = self.torch.type == "cuda"
        self._precision, self._dtype = options.precision, _AUTOCAST.get(options.precision)
        if options.threads:
            torch.set_num_threads(options.threads)
        if options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.cuda:
            torch.cuda.set_device(self.torch)
        self._first_stream = None
        if self.cuda and options.cuda_graphs:
            # The default stream cannot be captured. Eager work must use the captured stream too, since
            # autograd remembers each parameter's stream, and cuBLAS allocates a workspace for each stream.
            torch.cuda.synchronize()
            self._first_stream = torch.cuda.current_stream()
            torch.cuda.set_stream(side_stream(self.torch.index, "graphs"))
        self.copier = copier_for(self.torch)

    def close(self) -> None:
        if self._first_stream:
            self._first_stream.wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(self._first_stream)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name(self.torch) if self.cuda else "CPU"

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize(self.torch)

    def set_tf32(self) -> None:
        """Call this once the job has made its model and run its `setup`."""
        if self.cuda:
            set_tf32(self._precision)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch.type, self._dtype) if self._dtype else _NO_AUTOCAST

    def seed(self, seed: int) -> None:
        seed_everything(seed)
        self.seed_gpu(seed)

    def seed_gpu(self, seed: int) -> None:
        if self.cuda:
            torch.cuda.default_generators[self.torch.index].manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Afterwards the generators go on as if nothing had drawn from them."""
        with undisturbed(), torch.random.fork_rng([self.torch.index], enabled=self.cuda):
            self.seed(seed)
            yield

    def move(self, nest: Any) -> Any:
        """A nest with its tensors on this device."""
        return map_tensors(lambda tensor: tensor.to(self.torch), nest)

    def copy(self, nest: Any) -> Any:
        """`move` for saved state. `+=` on a CSR tensor resizes its memory, which a view cannot do."""
        return self.move(map_tensors(lambda tensor: tensor.clone(), nest))

    def read_later(self, values: torch.Tensor) -> Callable[[], list[float]]:
        """Start copying numbers to the host. Calling the result waits only for the work queued until now."""
        if not self.cuda:
            return values.tolist
        host = values.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream(self.torch.index).record_event()

        def read() -> list[float]:
            done.synchronize()
            return host.tolist()

        return read
