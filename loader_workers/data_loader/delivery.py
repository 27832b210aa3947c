"""What happens to a batch or an error on its way to the user: the copy to a device, pinning, re-raising."""

import importlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NoReturn

import torch

from loader_workers.client.device_copy import SMALL_BATCH_BYTES, Copier, copier_for
from loader_workers.compat import torch_data
from loader_workers.errors import NotRepeated, StokerError, WorkerError
from loader_workers.protocol import pickled, subclasses
from loader_workers.protocol.messages import Answer


class Pinner(Copier):
    """Copies batches into torch's page-locked memory, a large batch one ahead in a thread.

    A page-locked slot would not do. The user's `non_blocking` copy may still be reading a batch that has been
    dropped, and only torch's own allocator waits for such a copy before it uses the memory again.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        index = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "stoker-pin", torch.accelerator.set_device_index, (index,))

    def copy(self, batch: Any, size: int) -> Any:
        return torch_data.pin_memory(batch)

    def copies_ahead(self, size: int) -> bool:
        return size > SMALL_BATCH_BYTES

    def start(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(torch_data.pin_memory, batch).result


def device_copier(device: torch.device | int | None) -> Copier | None:
    copier = None if device is None else copier_for(device)
    if copier:
        copier.map_tensors = pickled.map_tensors  # type: ignore[assignment]
    return copier


def copier_of(loader: Any) -> Copier | None:
    """Call it after forking the workers, since it may start CUDA."""
    if loader.pin_memory and loader.pin_memory_device:
        warnings.warn("pin_memory_device is deprecated; the current accelerator is used", stacklevel=2)
    if copier := device_copier(loader._options.device):
        return copier
    if not loader.pin_memory:
        return None
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator and accelerator.type != "mps":
        return Pinner()
    cause = "not supported on MPS" if accelerator else "no accelerator is found"
    warnings.warn(f"'pin_memory' argument is set as true but {cause}, so it has no effect", stacklevel=2)
    return None


def raise_error(answer: Answer, worker: int | None) -> NoReturn:
    """Raise what a worker caught as torch does, with its own type. `worker` is None for a loader host."""
    module, _, name = answer.error_class.partition(":")
    if worker is not None and module:  # a host must not be able to cause an import
        with suppress(ImportError):
            importlib.import_module(module)
    kind = subclasses.find_class(module, name, (Exception,))
    if kind in (WorkerError, NotRepeated) or (kind is None and worker is not None):
        raise WorkerError(answer.error)
    if kind in (None, StokerError):
        raise StokerError(answer.error)
    where = "on a loader host" if worker is None else f"in DataLoader worker process {worker}"
    torch_data.reraise(kind, answer.error, where)
