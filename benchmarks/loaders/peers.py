"""The peers: other data loaders, each as an endless stream of shuffled batches from two producers.

The settings are the fastest of those that we tried from each project's documentation.
This also runs in `.venv-peers`, so it must not import Stoker.
"""

import functools
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

PRODUCERS = 2
_PREFETCH = 8  # batches, over both producers
_RAY_BLOCKS = 2000


def shuffled_ids(size: int, batch_size: int, seed: int = 0) -> Iterator[list[int]]:
    generator = np.random.default_rng(seed)
    while True:
        for ids in generator.permutation(size).reshape(-1, batch_size):
            yield ids.tolist()


def dataloader(dataset: Any, batch_size: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=PRODUCERS,
        persistent_workers=True,
        prefetch_factor=_PREFETCH // PRODUCERS,
    )
    while True:
        yield from loader


def dataloader_no_workers(dataset: Any, batch_size: int) -> Iterator[Any]:
    """With no workers, which is its default. The consumer builds each batch, so nothing overlaps."""
    from torch.utils.data import DataLoader

    while True:
        yield from DataLoader(dataset, batch_size, shuffle=True)


def opennmt(dataset: Any, batch_size: int) -> Iterator[Any]:
    """OpenNMT's `batch_queue` design: acquire a semaphore before each put, release it after each get."""
    import torch
    import torch.multiprocessing

    context = torch.multiprocessing.get_context("fork")
    queue, semaphore = context.Queue(), context.Semaphore(_PREFETCH)

    def produce(seed: int) -> None:
        for ids in shuffled_ids(len(dataset), batch_size, seed):
            batch = torch.stack([dataset[i] for i in ids])
            semaphore.acquire()
            queue.put(batch)

    for seed in range(PRODUCERS):
        context.Process(target=produce, args=(seed,), daemon=True).start()
    while True:
        batch = queue.get()
        semaphore.release()
        yield batch


def grain_processes(dataset: Any, batch_size: int) -> Iterator[Any]:
    import grain

    options = grain.MultiprocessingOptions(PRODUCERS, per_worker_buffer_size=_PREFETCH // PRODUCERS)
    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)  # its advice for data in memory
    yield from _grain(dataset, batch_size).to_iter_dataset(no_threads).mp_prefetch(options)


def grain_threads(dataset: Any, batch_size: int) -> Iterator[Any]:
    import grain

    yield from _grain(dataset, batch_size).to_iter_dataset(grain.ReadOptions(PRODUCERS, _PREFETCH))


def spdl(dataset: Any, batch_size: int) -> Iterator[Any]:
    """In threads, a whole batch to a task, in order of completion, and with its statistics off."""
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(shuffled_ids(len(dataset), batch_size))
        .pipe(functools.partial(_stack, dataset), concurrency=2 * PRODUCERS)
        .add_sink(buffer_size=_PREFETCH)
        .build(num_threads=PRODUCERS, task_hook_factory=lambda stage: [])
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def ray_data(dataset: Any, batch_size: int, batches_in_block: int) -> Iterator[Any]:
    """Each task draws a large block of examples, and batches are slices of it that need no copy."""
    ray = _start_ray()

    def read(block: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"x": _stack(dataset, np.random.randint(len(dataset), size=len(block["id"])).tolist())}

    ids = ray.data.range(_RAY_BLOCKS * batches_in_block * batch_size, override_num_blocks=_RAY_BLOCKS)
    blocks = ids.map_batches(read, batch_size=None)
    while True:
        for batch in blocks.iter_batches(batch_size=batch_size, prefetch_batches=0):
            yield batch["x"]


def _stack(dataset: Any, ids: list[int]) -> np.ndarray:
    return np.array([dataset[i] for i in ids])  # less Python than `np.stack`


def _grain(dataset: Any, batch_size: int) -> Any:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    return grain.MapDataset.source(dataset).shuffle(seed=0).repeat().batch(batch_size)


def _start_ray() -> Any:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Ray runs only in a network namespace that has nothing but loopback")
    home = Path(os.environ["BENCHMARK_SOCKET"]).parent
    # Without this file Ray asks the cloud's metadata service where it runs, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"], os.environ["RAY_USAGE_STATS_ENABLED"] = str(home), "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # makes Ray bind to loopback, on Linux too
    import ray

    # A small object store reuses its pages. A large one spends more on page faults than on copying.
    ray.init(num_cpus=PRODUCERS, include_dashboard=False, object_store_memory=768 << 20, _temp_dir=str(home))
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray
