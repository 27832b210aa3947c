"""Captures and keeps CUDA graphs."""

import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from loader_workers import StokerError

MAX_GRAPHS = 8
"""The most graphs in one cache. Each graph of a micro-batch keeps its own gradients."""
WARM_UP_RUNS = 2
"""Eager runs before a capture. They are real training, and torch compiles, plans and allocates in them."""
_MAX_COUNTED_KEYS = 1024
_NOT_THE_JOB = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).parents[1] / folder) for folder in ("compat", "graphs", "parallel", "step")),
)

Output = TypeVar("Output")
Entry = TypeVar("Entry", bound="Graph[Any]")


class Graph(Generic[Output]):
    """The kernels of one call of a function. Capturing them runs its Python, and nothing on the GPU."""

    capturing = False

    def __init__(self, function: Callable[[], Output], pool: Any = None) -> None:
        """Graphs that share a `pool` of memory overwrite each other's outputs, so use an output at once."""
        self._graph, failure = torch.cuda.CUDAGraph(), None
        try:
            # Only this thread is restricted, since NCCL's watchdog queries events at any time.
            with torch.cuda.graph(self._graph, pool, torch.cuda.current_stream(), "thread_local"):
                try:
                    with _forbid_syncs():
                        self._output = function()
                except Exception as error:
                    failure = error
        except RuntimeError as error:  # ending a capture fails too if CUDA has refused a call in it
            failure = failure or error
        if isinstance(failure, StokerError | torch.OutOfMemoryError):
            raise failure
        if failure:
            raise _refusal(failure) from None

    def replay(self) -> Output:
        """Each replay returns the same tensors, with new values."""
        self._graph.replay()
        return self._output

    def pool(self) -> Any:
        return self._graph.pool()


class GraphCache(dict[Hashable, Entry]):
    """Graphs for the first few keys that repeat."""

    def __init__(self) -> None:
        super().__init__()
        self._eager_runs = Counter[Hashable]()

    def is_warm(self, key: Hashable) -> bool:
        """Whether to capture a key that has no graph yet. If not, the caller runs it eagerly."""
        if len(self) == MAX_GRAPHS:
            return False
        if len(self._eager_runs) == _MAX_COUNTED_KEYS:
            self._eager_runs.clear()
        self._eager_runs[key] += 1
        return self._eager_runs[key] > WARM_UP_RUNS

    def pool(self) -> Any:
        return next((graph.pool() for graph in self.values()), None)

    def clear(self) -> None:
        super().clear()
        self._eager_runs.clear()


def refuse_in_capture(name: str) -> None:
    """Refuse a method of `Run` that works on the host, if a loss calls it during a capture."""
    if Graph.capturing:
        raise StokerError(
            f"--cuda_graphs cannot capture a loss that uses `run.{name}`, since a replay runs no Python; "
            "use it in a hook, which can pass values to the loss in `run.state`"
        )


def refuse_cudnn_dropout(model: nn.Module) -> None:
    """cuDNN keeps an RNN's random state in a buffer of its own, which torch replaces at every seeding."""
    for name, module in model.named_modules():
        has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if has_dropout and torch.backends.cudnn.enabled:
            raise StokerError(
                f"--cuda_graphs cannot seed the dropout within cuDNN's {type(module).__name__} "
                f"({name or 'the model'}); use layers of their own, with `nn.Dropout` between them"
            )


@contextmanager
def _forbid_syncs() -> Iterator[None]:
    """Have torch raise at a sync before CUDA sees it, since CUDA's refusal leaves the capture unfinished."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    Graph.capturing = True
    try:
        yield
    finally:
        Graph.capturing = False
        torch.cuda.set_sync_debug_mode(before)


def _refusal(error: Exception) -> StokerError:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((one for one in reversed(frames) if not one.filename.startswith(_NOT_THE_JOB)), None)
    where = (
        f"{frame.filename}, line {frame.lineno} (`{frame.line}`)"
        if frame
        else "the backward pass or the optimizer"
    )
    cause = str(error).strip().partition("\n")[0]
    if "synchronizing CUDA operation" in cause:
        cause = (
            "it waits for the GPU, as do reading a value (`.item()`, `if tensor:`), indexing with a mask "
            "or a list, and copying from the host"
        )
    return StokerError(f"--cuda_graphs cannot capture {where}: {cause}")
