"""Target tokens a second of the `translation` recipe and of OpenNMT-py 3.5.1, on two cores.

Both get the same subwords, model size, tokens a step and torch. The first run makes `.venv-opennmt`.
"""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import yaml

from benchmarks.harness.processes import start_candidates
from benchmarks.harness.sampling import Samples, interleave
from benchmarks.harness.settings import ROOT
from benchmarks.harness.tables import compare, show
from benchmarks.translation.trainers import SAMPLE_STEPS
from trainer.recipes.translation.pairs import Corpora
from trainer.recipes.translation.vocabulary import END, encode, learn_vocabulary

_ENVIRONMENT = ROOT / ".venv-opennmt"
_PYTHON = _ENVIRONMENT / "bin/python"
_CORES = 2
_STEP_TOKENS = 2048

# Where OpenNMT-py has a choice, it gets the faster: text that is already tokenized, no dropout on
# attention (the recipe has none), one batch a step, no loader process, and no saving.
_OPENNMT = {
    "share_vocab": True,
    "encoder_type": "transformer",
    "decoder_type": "transformer",
    "position_encoding": True,
    "layers": 2,
    "hidden_size": 128,
    "word_vec_size": 128,
    "heads": 4,
    "transformer_ff": 512,
    "share_embeddings": True,
    "share_decoder_embeddings": True,
    "dropout": [0.1],
    "attention_dropout": [0.0],
    "label_smoothing": 0.1,
    "param_init": 0,
    "param_init_glorot": True,
    "batch_type": "tokens",
    "normalization": "tokens",
    "batch_size_multiple": 1,
    "bucket_size": 29_000,
    "num_workers": 0,
    "optim": "adam",
    "adam_beta2": 0.98,
    "decay_method": "noam",
    "warmup_steps": 400,
    "learning_rate": 4e-3 * (128 * 400) ** 0.5,
    "max_grad_norm": 0,
    "keep_checkpoint": 0,
    "seed": 1,
}


def translation(multi30k: Path, rounds: int, steps: int) -> Samples:
    """Times `rounds` x `steps` steps of each, in short samples, since a shared host's speed drifts."""
    install_opennmt()
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        tokenized = _write_tokenized(multi30k, Path(scratch))
        commands = {
            "Stoker": _stoker(multi30k, Path(scratch, "with"), hidden_dropout=0.1),
            "OpenNMT-py": _opennmt(tokenized, hidden_dropout=True),
            "Stoker, no hidden dropout": _stoker(multi30k, Path(scratch, "without"), hidden_dropout=0.0),
            "OpenNMT-py, no hidden dropout": _opennmt(tokenized, hidden_dropout=False),
        }
        with start_candidates(commands) as started:
            samplers = {name: candidate.measure for name, candidate in started.items()}
            samples = interleave(samplers, max(rounds * steps // SAMPLE_STEPS, 1))
    show("translation", samples, {"rate": "target tokens/s"})
    for model in "", ", no hidden dropout":
        compare(samples, f"Stoker{model}", f"OpenNMT-py{model}", least=1.5)
    return samples


def install_opennmt() -> None:
    """In an environment of its own, which falls back on this one for torch and numpy."""
    if (_ENVIRONMENT / "bin/onmt_train").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", _ENVIRONMENT], check=True)
    packages = next(_ENVIRONMENT.glob("lib/python*/site-packages"))
    (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
    install = [str(_PYTHON), "-m", "pip", "install", "--quiet"]
    requirements = ROOT / "benchmarks/translation/requirements-opennmt.txt"
    subprocess.run([*install, "-r", requirements], check=True)
    subprocess.run([*install, "--no-deps", "OpenNMT-py==3.5.1"], check=True)


def _write_tokenized(multi30k: Path, folder: Path) -> Path:
    corpus = Corpora([multi30k / "train"], "de", "en")
    learned = learn_vocabulary(corpus, size=4000, coverage=1.0)
    for side, language in enumerate(("de", "en")):
        lines = (encode(learned, corpus[index][side])[:-1] for index in range(len(corpus)))
        (folder / language).write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    (folder / "vocabulary").write_text("".join(f"{piece}\t1\n" for piece in range(END + 1, learned["size"])))
    return folder


def _stoker(multi30k: Path, out: Path, hidden_dropout: float) -> list[object]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={_CORES}"]
    job = [
        "-m",
        "trainer.main",
        "benchmarks.translation.trainers:stoker",
        f"--job.train={multi30k.resolve()}/train",
    ]
    job += [f"--job.hidden_dropout={hidden_dropout}"]
    return [*torchrun, *job, "--device=cpu", f"--out={out}", f"--batch.tokens={_STEP_TOKENS // _CORES}"]


def _opennmt(tokenized: Path, hidden_dropout: bool) -> list[object]:
    """It has no ranks on CPUs, so one process gets a thread for each core."""
    config = _OPENNMT | {
        "data": {"train": {"path_src": str(tokenized / "de"), "path_tgt": str(tokenized / "en")}},
        "src_vocab": str(tokenized / "vocabulary"),
        "save_model": str(tokenized / "model"),
        "batch_size": _STEP_TOKENS,
    }
    path = tokenized / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    command = [_PYTHON, "-m", "benchmarks.translation.trainers", hidden_dropout, "-config", path]
    return ["env", f"OMP_NUM_THREADS={_CORES}", *command]
