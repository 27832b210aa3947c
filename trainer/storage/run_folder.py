"""A run's folder, apart from its checkpoints. Only rank 0 touches it."""

import json
import math
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from time import time
from typing import Any

import numpy as np
import yaml

from loader_workers import StokerError
from loader_workers.leaves import map_leaves
from loader_workers.protocol import messages, nest
from loader_workers.store.disk import replacing
from loader_workers.store.urls import PROTOCOL
from trainer.storage.ownership import Ownership
from trainer.storage.records import CONFIG, LOSSES, METRICS


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StokerError(f"cannot write {path}: {error.strerror or error}") from None


def local(path: Path) -> Path:
    """Refuse a URL, since `Path` would take `s3://bucket` for a folder named `s3:`."""
    if match := PROTOCOL.match(str(path)):
        raise StokerError(
            f"{match[1]}://{str(path)[match.end() :]} is a URL; give a local path, or mount the store"
        )
    return path


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = local(path)
        self.ownership = Ownership(self.path)

    def lock(self) -> None:
        with writing(self.path):
            self.ownership.lock()

    def close(self) -> None:
        self.ownership.unlock()

    def append(self, name: str, line: str) -> None:
        self.ownership.check()
        with (
            writing(self.path / name),
            (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(line + "\n")

    def replace(self, name: str, content: bytes) -> None:
        """A reader sees the old content or the new, never a part."""
        path = self.path / name
        self.ownership.check()
        with writing(path), replacing(path) as partial:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(content)

    def write_config(self, values: Mapping[str, Any]) -> None:
        document: dict[str, Any] = {}
        for key, value in values.items():
            section, dot, name = key.partition(".")
            if dot:
                document.setdefault(section, {})[name] = value
            else:
                document[key] = value
        self.replace(CONFIG, yaml.safe_dump(document, sort_keys=False, allow_unicode=True).encode())

    def read_config(self) -> dict[str, Any]:
        """The latest start's options, by their dotted keys. Empty before the first start."""
        values: dict[str, Any] = {}
        with suppress(FileNotFoundError, yaml.YAMLError):
            for name, value in (yaml.safe_load((self.path / CONFIG).read_bytes()) or {}).items():
                is_section = isinstance(value, dict)
                values |= (
                    {f"{name}.{key}": one for key, one in value.items()} if is_section else {name: value}
                )
        return values

    def record(self, step: int, values: Mapping[str, float]) -> None:
        self.append(METRICS, to_json({"step": step, "time": round(time(), 3), **values}))

    def forget(self, step: int, keys: Collection[str]) -> set[str]:
        """Take these metrics of one step out of the file. Returns the keys that were found."""
        records, found = list(self.records(METRICS)), set[str]()
        for record in records:
            for key in record.keys() & keys if record["step"] == step else ():
                found.add(key)
                del record[key]
        if found:
            self._write_records(METRICS, (record for record in records if record.keys() - {"step", "time"}))
        return found

    def rewind(self, step: int | None, aside: Path | None) -> None:
        """Drop the records after `step`, or with None all. First copy them to `aside`, if it is given."""
        for name in METRICS, LOSSES:
            if aside and (self.path / name).exists():
                with writing(aside):
                    shutil.copyfile(self.path / name, aside / name)
            kept = (record for record in self.records(name) if step is not None and record["step"] <= step)
            self._write_records(name, kept)

    def records(self, name: str) -> Iterator[dict[str, Any]]:
        """The lines of `METRICS` or `LOSSES`. A run may be writing the file meanwhile."""
        with suppress(FileNotFoundError), (self.path / name).open("rb") as lines:
            for line in lines:
                with suppress(ValueError, LookupError, TypeError):  # a kill can cut the last line short
                    if isinstance((record := json.loads(line))["step"], int):
                        yield record

    def _write_records(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        self.replace(name, "".join(json.dumps(record) + "\n" for record in records).encode())

    def cached(self, name: str, compute: Callable[[], np.ndarray], fresh: bool) -> np.ndarray:
        """An array that is costly to compute. With `fresh`, what an earlier run left is not trusted."""
        path = self.path / "cache" / name
        if not fresh and path.exists():
            checksum, _, data = path.read_bytes().partition(b"\n")
            if checksum == messages.digest(data).encode():
                return nest.loads(data)
        array = compute()
        data = nest.dumps(array)
        self.replace(f"cache/{name}", messages.digest(data).encode() + b"\n" + data)
        return array


def to_json(data: Any) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(map_leaves(_finite, data))


def _finite(_: str, leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
