"""Tokens a second of the `finetune` recipe and of TRL's `SFTTrainer`, with LoRA, on two cores.

All get the same chats, model, adapters and torch, and about the same tokens a step. TRL's defaults include
bf16 and activation checkpointing, which are slow on many CPUs, so it also runs without them. Stoker does
not count the two last tokens of a chat, which it does not feed to the model. The first run makes `.venv-trl`.
"""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from benchmarks.finetune.chats import read_chats, write_chats
from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import ROOT, Settings
from benchmarks.harness.tables import compare, show

_ENVIRONMENT = ROOT / ".venv-trl"
_PYTHON = _ENVIRONMENT / "bin/python"
_CORES = 2
_CHATS = 1000
_STEP_TOKENS = 640  # about TRL's default batch of 8 chats

_FP32 = {"bf16": False, "gradient_checkpointing": False}
_TRL = {
    "TRL, defaults": {},
    "TRL, fp32": _FP32,
    "TRL, fp32, packing": _FP32
    | {"packing": True, "max_length": _STEP_TOKENS, "per_device_train_batch_size": 1},
}


def finetune(settings: Settings) -> dict[str, Samples]:
    chats = read_chats(settings.data_folder("multi30k") / "train", _CHATS)
    install_trl()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        data = write_chats(chats, Path(scratch, "chats.jsonl"))
        commands = {
            "Stoker": _stoker(data, Path(scratch, "padded"), pack=False),
            "Stoker, packing": _stoker(data, Path(scratch, "packed"), pack=True),
            **{name: _trl(data, Path(scratch, name), changes) for name, changes in _TRL.items()},
        }
        with start_candidates(commands) as started:
            samplers = {name: candidate.measure for name, candidate in started.items()}
            interleave(samplers, 1)  # a first step has one-time costs
            samples = interleave(samplers, settings.rounds)
    show("finetune", samples, {"rate": "tokens/s", "tokens": "tokens a step"})
    compare(samples, "Stoker", "TRL, defaults", least=1.2)
    compare(samples, "Stoker", "TRL, fp32")
    compare(samples, "Stoker", "TRL, fp32, packing")
    compare(samples, "Stoker, packing", "TRL, fp32, packing")
    return {"finetune": samples}


def install_trl() -> Path:
    """In an environment of its own, which falls back on this one for torch. Returns its site-packages."""
    if not (is_installed := (_ENVIRONMENT / "bin/trl").exists()):
        subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
    packages = next(_ENVIRONMENT.glob("lib/python*/site-packages"))
    if not is_installed:
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
        requirements = ROOT / "benchmarks/finetune/requirements-trl.txt"
        subprocess.run([_PYTHON, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
    return packages


def _stoker(data: Path, out: Path, pack: bool) -> list[object]:
    job = ["benchmarks.finetune.trainers:stoker", f"--job.data={data}", f"--job.pack={pack}"]
    options = [f"--batch.tokens={_STEP_TOKENS}", "--device=cpu", f"--out={out}"]
    return _on_all_cores(sys.executable, "-m", "trainer.main", *job, *options)


def _trl(data: Path, out: Path, changes: dict[str, object]) -> list[object]:
    return _on_all_cores(_PYTHON, "-m", "benchmarks.finetune.trainers", data, out, json.dumps(changes))


def _on_all_cores(*command: object) -> list[object]:
    return ["env", f"OMP_NUM_THREADS={_CORES}", *command]
