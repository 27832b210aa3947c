"""Copies batches to a device. To a GPU, it copies from page-locked slots while the caller goes on."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from loader_workers.client.slots import MAX_HELD, Pin
from loader_workers.errors import StokerError
from loader_workers.protocol.nest import map_tensors

log = logging.getLogger("stoker")

SMALL_BATCH_BYTES = 1 << 20
"""Copying this much takes less of the GPU's time than a second stream takes of the host's."""
_MAX_IN_FLIGHT = MAX_HELD - 4
"""Each unfinished copy holds a slot, and beyond `MAX_HELD` the feed would move batches to pageable memory."""


@cache
def side_stream(index: int, purpose: str) -> Any:
    """The process's one CUDA stream for a purpose on a GPU. torch caches memory for each stream apart."""
    return torch.cuda.Stream(index)


class Copier:
    """For a device that is not CUDA's."""

    pin: Pin | None = None

    map_tensors = staticmethod(map_tensors)
    """How it finds a batch's tensors."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, batch: Any, size: int) -> Any:
        """The batch on the device, ready for the current stream. It has `size` bytes."""
        return self.map_tensors(lambda tensor: tensor.to(self.device), batch)

    def copies_ahead(self, size: int) -> bool:
        """Whether it is worth calling `start` one batch early."""
        return False

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin a copy in the background. Calling the result makes it ready for the current stream."""
        raise NotImplementedError


class CudaCopier(Copier):
    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", self._index))
        self.pin = self._pin
        self._copy_stream = side_stream(self._index, "copies")
        self._may_pin = True
        self._in_flight: deque[tuple[Any, Any]] = deque()  # an event, and the batch whose slot it protects

    def copy(self, batch: Any, size: int) -> Any:
        if self.copies_ahead(size):
            return self.start(batch)()
        copy = self.map_tensors(self._copy_tensor, batch)
        self._hold(batch, torch.cuda.current_stream(self._index))
        return copy

    def copies_ahead(self, size: int) -> bool:
        return size > SMALL_BATCH_BYTES

    def start(self, batch: Any) -> Callable[[], Any]:
        copies: list[torch.Tensor] = []

        def copy_tensor(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(self._copy_tensor(tensor))
            return copies[-1]

        # `torch.cuda.stream` would look up the device several times, which costs more than the copy.
        with torch.cuda.device(self._index):
            before = torch.cuda.current_stream(self._index)
            torch.cuda.set_stream(self._copy_stream)
            try:
                copy = self.map_tensors(copy_tensor, batch)
            finally:
                torch.cuda.set_stream(before)
        done = self._hold(batch, self._copy_stream)

        def receive() -> Any:
            stream = torch.cuda.current_stream(self._index)
            stream.wait_event(done)
            for tensor in copies:  # or the allocator could reuse its memory while this stream reads it
                _recordable(tensor).record_stream(stream)
            return copy

        return receive

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True)

    def _hold(self, batch: Any, stream: Any) -> Any:
        """Keep the batch's slot from being reused until the stream has copied it. Returns that event."""
        if len(self._in_flight) == _MAX_IN_FLIGHT:
            self._in_flight.popleft()[0].synchronize()
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        event = stream.record_event()
        self._in_flight.append((event, batch))
        return event

    def _pin(self, memory: np.ndarray) -> Callable[[], None]:
        address, runtime = memory.ctypes.data, torch.cuda.cudart()
        if self._may_pin:
            try:
                with torch.cuda.device(self._index):
                    torch.cuda.check_error(int(runtime.cudaHostRegister(address, memory.nbytes, 0)))
            except torch.cuda.CudaError as error:
                self._may_pin = False
                _clear_last_error(self.device)
                _report_pageable(str(error))
        if not self._may_pin:
            return lambda: None

        def unpin() -> None:
            while self._in_flight:
                self._in_flight.popleft()[0].synchronize()
            with torch.cuda.device(self._index):
                runtime.cudaHostUnregister(address)

        return unpin


def _recordable(tensor: torch.Tensor) -> torch.Tensor:
    """torch has no `record_stream` for quantized and strided nested tensors, so this gives their bytes."""
    if tensor.is_quantized or (tensor.is_nested and tensor.layout == torch.strided):
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    return tensor


def _clear_last_error(device: torch.device) -> None:
    """CUDA keeps a failed call's error, and torch would raise it after this thread's next kernel launch.

    torch has no binding for `cudaGetLastError`, so a kernel of our own takes the error. If the GPU is
    really broken, the next call fails again.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)


@cache  # a DataLoader tries again in each epoch
def _report_pageable(cause: str) -> None:
    log.warning(f"warning: batches go to the GPU from pageable memory, since CUDA cannot lock it: {cause}")


def copier_for(device: torch.device | str | int) -> Copier | None:
    """None for the CPU, where batches already are."""
    try:
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # it depends on the kind of device
        raise StokerError(f"cannot use the device {device!r}: {str(error).partition('. ')[0]}") from None
    if device.type == "cpu":
        return None
    if device.type != "cuda":
        return Copier(device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise StokerError(f"there is no device {device}: torch finds {torch.cuda.device_count()} GPUs")
    return CudaCopier(device)
