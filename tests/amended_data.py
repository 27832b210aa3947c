"""Documents whose every token tells its row and its place, and random amendments to a pipeline over them."""

import json
from collections import Counter

import numpy as np

from loader_workers.data.shards import Shards, mix
from tests.shard_files import write_shard

SOURCES, FILES, ROWS_IN_A_FILE = "abc", 5, 1000
MAX_TOKENS = 16


def write(folder, draw, sizes=(0, 1, 7, 30, 60)):
    """The files of each source, in a format of its own, with the ids of their rows."""
    files = {}
    for number, source in enumerate(SOURCES):
        suffix = draw.choice(["tar", "tar.gz", "parquet", "jsonl", "jsonl.zst"])
        for file in range(FILES):
            first = (number * FILES + file) * ROWS_IN_A_FILE
            ids = range(first, first + (draw.choice(sizes) if file else sizes[-2]))
            files[str(write_shard(folder / source / f"{file}.{suffix}", ids))] = ids
    return files


def tokens_of(id):
    return [id * MAX_TOKENS + place for place in range(1 + id * 7 % (MAX_TOKENS - 1))]


def first_spec(draw, files, epoch):
    """A pipeline as plain data. `pack` is 0, or the length; `late` packs after the mix and not before."""
    names = draw.sample(SOURCES, draw.randint(1, 3))
    return {
        "sources": {name: _new_source(draw, files, name) for name in sorted(names)},
        "epoch": epoch,
        "form": draw.choice(["dict", "list", "nested"]),
        "pack": draw.choice([0, 5, 24]),
        "late": draw.random() < 0.5,
        "overlap": draw.random() < 0.5,
        "shuffle": draw.random() < 0.8,
        "window": draw.choice([6000, 40_000, 1 << 24]),
    }


def _new_source(draw, files, name):
    own = [file for file in files if file.split("/")[-2] == name]
    return {"files": own[: draw.randint(1, 4)], "spare": own, "weight": draw.choice([1, 2, 5]), "drop": 0}


def amended(draw, spec, files):
    """With a few random changes. A source keeps its first file, so that it has rows."""
    spec = json.loads(json.dumps(spec))
    for change in draw.choices(["file", "file", "source", "weight", "filter", "pack", "form"], k=2):
        sources = spec["sources"]
        source = sources[draw.choice(list(sources))]
        if change == "file":
            file = draw.choice(source["spare"][1:])
            source["files"] = sorted({*source["files"]} ^ {file})
        elif change == "source" and (name := draw.choice(SOURCES)) not in sources:
            sources[name] = _new_source(draw, files, name)
        elif change == "source" and len(sources) > 1:
            del sources[name]
        elif change == "weight":
            source["weight"] = draw.choice([1, 3, 9])
        elif change == "filter":
            source["drop"] = draw.choice([0, 5, 7])
        elif change == "pack" and spec["pack"]:
            spec |= {"pack": draw.randint(3, 30), "late": draw.random() < 0.5}
        elif change == "form":
            spec["form"] = draw.choice(["dict", "list", "nested"])
    return spec


def pipeline(spec):
    """Its rows have `tokens` and `documents`, packed or not."""

    def rows_of(source):
        rows = Shards(source["files"], shuffle=spec["shuffle"], window_bytes=spec["window"])
        if drop := source["drop"]:
            rows = rows.filter(lambda row: int(row["id"]) % drop != 1)
        rows = rows.map(lambda row: {"tokens": tokens_of(int(row["id"]))})
        return rows if spec["late"] else finished(rows)

    def finished(rows):
        return rows.pack(spec["pack"], overlap=spec["overlap"]) if spec["pack"] else rows.map(_padded)

    sources = {name: rows_of(source) for name, source in spec["sources"].items()}
    weights, epoch = {name: source["weight"] for name, source in spec["sources"].items()}, spec["epoch"]
    if spec["form"] == "dict":
        whole = mix(sources, weights, epoch=epoch)
    elif len(sources) == 1 and epoch == "exactly_once":
        (whole,) = sources.values()
    elif spec["form"] == "list" or len(sources) < 3:
        whole = mix(list(sources.values()), list(weights.values()), epoch=epoch)
    else:
        first, *others = sources.values()
        inner = mix(others, list(weights.values())[1:], epoch="exactly_once")
        whole = mix([first, inner], epoch=epoch)
    return finished(whole) if spec["late"] else whole


def _padded(row):
    tokens = np.zeros(MAX_TOKENS, np.int64)
    tokens[: len(row["tokens"])] = row["tokens"]
    return {"tokens": tokens, "documents": (np.arange(MAX_TOKENS) < len(row["tokens"])).astype(np.int64)}


def targets(spec, tokens, documents):
    """The tokens of rows that count, without padding and without the token that `overlap` repeats."""
    first = int(bool(spec["pack"] and spec["overlap"]))
    return tokens[..., first:][documents[..., first:] > 0].tolist()


def tokens_in(spec, files):
    return {
        token
        for source in spec["sources"].values()
        for file in source["files"]
        for id in files[file]
        if not source["drop"] or id % source["drop"] != 1
        for token in tokens_of(id)
    }


def audit_one_pass(given, specs, files):
    """`given` has the tokens that came under each spec. None came twice, and none that stayed is lost."""
    counts = Counter(token for tokens in given for token in tokens)
    assert [token for token, count in counts.items() if count > 1] == []
    for tokens, spec in zip(given, specs, strict=True):
        assert set(tokens) <= tokens_in(spec, files)
    # A row that an earlier filter has dropped has had its turn.
    dropped = set()
    for spec in specs[:-1]:
        unfiltered = {name: source | {"drop": 0} for name, source in spec["sources"].items()}
        dropped |= tokens_in(spec | {"sources": unfiltered}, files) - tokens_in(spec, files)
    assert tokens_in(specs[-1], files) - dropped - counts.keys() == set()
