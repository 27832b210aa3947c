"""A candidate that reads whole epochs, shuffled, with two loaders. Each function gives its loader."""

import os
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.harness.processes import HarnessClient
from benchmarks.streams.files import BATCH_SIZE, LOADERS, collate_tar_rows, rows_of

_BUFFER = 1000  # what both libraries' manuals use


def stoker(folder: str, suffix: str, files: int) -> Iterable:
    from loader_workers import BatchQueue
    from loader_workers.data.shards import Shards

    collate = collate_tar_rows if suffix == "tar" else None
    return BatchQueue(Shards(f"{folder}/*.{suffix}"), BATCH_SIZE, loaders=LOADERS, collate_fn=collate)


def webdataset(folder: str, suffix: str, files: int) -> Iterable:
    import webdataset

    folder = folder.replace("s3:/", os.environ.get("AWS_ENDPOINT_URL", ""))  # it reads HTTP through curl
    source = webdataset.WebDataset(f"{folder}/{{00000..{files - 1:05}}}.tar", shardshuffle=100, seed=0)
    return _torch_loader(source.shuffle(_BUFFER), collate_fn=collate_tar_rows)


def datasets(folder: str, suffix: str, files: int) -> Iterable:
    import datasets

    source = datasets.load_dataset("parquet", data_files=f"{folder}/*.parquet", split="train", streaming=True)
    return _torch_loader(source.shuffle(seed=0, buffer_size=_BUFFER).with_format("numpy"))


def litdata(folder: str, suffix: str, files: int) -> Iterable:
    """From a bucket, it reads the copy in its cache after the first epoch."""
    import litdata
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no option for a server without TLS
    source = litdata.StreamingDataset(folder, shuffle=True, cache_dir=os.environ["LITDATA_CACHE_DIR"])
    return litdata.StreamingDataLoader(
        source, batch_size=BATCH_SIZE, num_workers=LOADERS, persistent_workers=True
    )


def convert_for_litdata(folder: str, files: int, count: int) -> None:
    import litdata

    inputs = [(file, count) for file in range(files)]
    litdata.optimize(
        _litdata_rows, inputs, folder, chunk_size=count, num_workers=LOADERS, start_method="fork"
    )


def _litdata_rows(task: tuple[int, int]) -> Iterable:
    yield from rows_of(*task)


def _torch_loader(source: Any, **arguments: Any) -> DataLoader:
    return DataLoader(source, BATCH_SIZE, num_workers=LOADERS, persistent_workers=True, **arguments)


def _epoch(loader: Iterable, rows: int) -> float:
    start, total = time.perf_counter(), 0
    for batch in loader:
        tokens = batch["tokens"] if isinstance(batch, dict) else batch
        total += int(tokens[:, 0].sum()) + len(tokens)
    assert total == rows * (rows + 1) // 2, "the epoch did not hold each row once"
    return rows / (time.perf_counter() - start)


def main(name: str, folder: str, suffix: str, files: int, count: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        caches = (
            "HF_HOME",
            "LITDATA_CACHE_DIR",
            "DATA_OPTIMIZER_CACHE_FOLDER",
            "DATA_OPTIMIZER_DATA_CACHE_FOLDER",
        )
        os.environ |= {cache: tempfile.mkdtemp(dir=scratch) for cache in caches}
        os.environ |= {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}
        if name == "convert":
            return convert_for_litdata(folder, files, count)
        loader, harness = globals()[name](folder, suffix, files), HarnessClient()
        while True:
            harness.next_request()
            harness.reply(rate=_epoch(loader, files * count))


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
