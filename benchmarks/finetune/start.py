"""What a file of chats adds to the time and the memory of `finetune`'s start, beside `apply_chat_template`.

The model is tiny, and has SmolLM2's tokenizer and template. A run of one step on 64 chats is subtracted:
imports and the model cost the same for any file. A chat has three turns, each of two Multi30k pairs.
"""

import json
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import trainer
from benchmarks.finetune.chats import MODEL
from benchmarks.harness.sampling import Sample, Samples, interleave, median
from benchmarks.harness.settings import Settings
from benchmarks.harness.tables import compare, show
from loader_workers.data.text import read_lines

_FEW, _CHATS, _TURNS, _PAIRS = 64, 10_000, 3, 2
_MAX_LENGTH = 192  # every chat is still tokenized whole, and the logits of the step stay small
_PASS, _SMALL = "apply_chat_template", f"{_FEW} chats"


def finetune_start(settings: Settings) -> dict[str, Samples]:
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    import trainer.recipes.finetune.model  # noqa: F401 (so that no forked run imports it again)

    multi30k = settings.data_folder("multi30k")
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        root, tokenizer = Path(scratch), AutoTokenizer.from_pretrained(MODEL)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(
            root / "model"
        )
        tokenizer.save_pretrained(root / "model")
        few, some, many = (_write(multi30k, root, count) for count in (_FEW, _CHATS, 10 * _CHATS))
        run = partial(_run, root)
        _forked(run, some, 1, "kept")
        times = {
            _PASS: partial(_forked, _one_pass, tokenizer, some),
            _SMALL: partial(_forked, run, few, 1),
            "1 loader": partial(_forked, run, some, 1),
            "2 loaders": partial(_forked, run, some, 2),
            "second run": partial(_forked, run, some, 1, "kept"),
        }
        samples = interleave(times, settings.rounds)
        larger = {"ten times the chats": [_forked(run, many, 2)]}
    for key in "seconds", "cpu_seconds":
        fixed = median(samples[_SMALL], key)
        for name, taken in (samples | larger).items():
            for sample in taken:
                sample[f"added_{key}"] = sample[key] - fixed * (name != _PASS)
    columns = {"added_seconds": "added s", "added_cpu_seconds": "added CPU s", "seconds": "s"}
    show(f"{_CHATS:,} chats", samples | larger, columns | {"rank_mb": "rank MB", "loader_mb": "loader MB"})
    compare(samples, "1 loader", _PASS, "added_seconds", most=1.3)
    compare(samples, "1 loader", _PASS, "added_cpu_seconds")
    compare(samples, "2 loaders", _PASS, "added_seconds", most=1.3 / 2)
    compare(samples, "second run", _PASS, "added_seconds")
    return {"finetune_start": samples | larger}


def _write(multi30k: Path, root: Path, count: int) -> Path:
    sides = {"user": "train.de", "assistant": "train.en"}
    lines = {role: list(read_lines(multi30k / name)) for role, name in sides.items()}

    def message(role: str, turn: int) -> dict[str, str]:
        picked = (lines[role][(turn * _PAIRS + one) % len(lines[role])] for one in range(_PAIRS))
        return {"role": role, "content": " ".join(picked)}

    with (path := root / f"{count}.jsonl").open("w") as file:
        for chat in range(count):
            messages = [message(role, chat * _TURNS + turn) for turn in range(_TURNS) for role in sides]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def _one_pass(tokenizer: Any, data: Path) -> None:
    for line in read_lines(data):
        tokenizer.apply_chat_template(json.loads(line)["messages"])


def _run(root: Path, data: Path, loaders: int, cache: str = "fresh") -> None:
    for name in "run", "fresh":
        shutil.rmtree(root / name, ignore_errors=True)
    options = {"job.model": root / "model", "job.data": data, "job.cache": root / cache, "out": root / "run"}
    options |= {
        "steps": 1,
        "batch.tokens": _MAX_LENGTH,
        "job.max_length": _MAX_LENGTH,
        "loaders.local": loaders,
        "metrics.port": 0,
        "device": "cpu",
    }
    trainer.fit("finetune", options)


def _forked(work: Callable[..., None], *arguments: Any) -> Sample:
    """The time and the peak memory of a child and of its loaders."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def measure() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        start = time.perf_counter()
        work(*arguments)
        own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        cpu = sum(usage.ru_utime + usage.ru_stime for usage in (own, children))
        memory = {"rank_mb": own.ru_maxrss / 1024, "loader_mb": children.ru_maxrss / 1024}
        results.put({"seconds": time.perf_counter() - start, "cpu_seconds": cpu, **memory})

    (child := context.Process(target=measure)).start()
    child.join()
    assert not child.exitcode
    return results.get()
