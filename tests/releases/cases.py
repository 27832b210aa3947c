"""The runs that each release stores. Paths are relative to a folder that has `data` and will have `run`."""

from dataclasses import dataclass

JOB = "tests.jobs.released:job"


@dataclass(frozen=True)
class Case:
    command: str
    ranks: int = 1
    since: str = "080d4e2"
    """The first release that can run it."""
    past: str = "stopped"
    """What happens to the run before it is stored: the name of a method of `StoredRun`."""
    lines: str = "0.5\n-1\n"
    """The input of `stoker predict`."""
    mirrored: bool = False
    """Whether a release that has `--mirror` is given it."""
    clips: bool = False
    """Whether gradients are clipped, which release 080d4e2 rounded otherwise."""
    again: str = ""
    """Options without which a release cannot `evaluate` or `predict` from its own run."""

    @property
    def job(self):
        return self.command.split()[0]


def later(command, **rest):
    return Case(command, since="0e2fe13", **rest)


LM = "lm --job.context 8 --job.width 8 --job.layers 1 --job.dropout 0.1 --job.length 4 --job.held_out 0.1"
LM += " --batch.size 4 --optim.warmup 2"
TRANSLATION = "translation --job.src de --job.tgt en --job.layers 1 --job.width 8 --job.feed_forward 8"
TRANSLATION += " --job.valid data/valid --job.beam 1 --batch.tokens 48 --optim.warmup 2"
CORPORA = "--job.train [data/a,data/b]"
CLASSIFY = "classify --job.size 36 --job.width 2 --batch.size 4"
FINETUNE = "finetune --job.model data/llama --job.data data/chats.jsonl --job.valid data/valid-chats.jsonl"
FINETUNE += " --job.new_tokens 3 --batch.tokens 96"
UNCLIPPED = "--optim.clip 1e9"
FOLDERS = "--job.shards [data/parquet,data/jsonl.gz]"
PHOTO = "data/photos/red/0.jpg\n"

RECIPES = {
    # The keys' bias has no gradient but rounding errors, which Adam's default epsilon would blow up.
    "lm": Case(f"{LM} --job.text data/a.de --optim.eps 1e-4", lines="eins\n", clips=True),
    "lm_tokens_fsdp": Case(
        f"{LM} {UNCLIPPED} --job.tokens data/tokens.bin --job.vocabulary 50 --parallel fsdp --precision bf16",
        2,
        lines="7 8\n",
    ),
    "lm_shards": later(f"{LM} --job.shards data/documents.jsonl", lines="eins\n", mirrored=True),
    "translation": Case(f"{TRANSLATION} --job.train data/a --job.test data/valid", lines="eins zwei\n"),
    "translation_mix": Case(
        f"{TRANSLATION} {CORPORA} --job.weights [1,0.37]",
        past="resumed_from_another",
        again=CORPORA,
        lines="eins zwei\n",
        mirrored=True,
    ),
    "classify": Case(f"{CLASSIFY} --job.images data/photos", lines=PHOTO),
    "classify_shards": later(
        f"{CLASSIFY} --job.shards data/photos.tar --job.classes [blue,red]", lines=PHOTO
    ),
    "recognize": Case(
        f"recognize {UNCLIPPED} --job.labels data/labels.csv --job.image_width 32 --job.width 8"
        " --job.bootstrap 7 --batch.size 4",
        lines=PHOTO,
    ),
    "bags": Case("bags --job.bags data/bags.npz --job.width 4 --batch.size 8", lines="data/bag.npz\n"),
    "grow": Case(
        "grow --job.shapes data/shapes.npz --job.width 2 --job.max_age 3 --job.pool_batches 2"
        " --job.sample_steps 1 --batch.size 3 --optim.warmup 2",
        lines="[[4,0],[4,1]]\n",
    ),
    "selftune": Case(
        "selftune --job.images data/images.npz --job.width 4 --job.warmup_epochs 0 --batch.size 6",
        lines="data/image.png\n",
    ),
    "finetune": later(FINETUNE, lines="eins\n"),
    "finetune_lora": later(
        f"{FINETUNE} --job.lora_rank 2 --job.lora_targets [q_proj,v_proj]", lines="eins\n", mirrored=True
    ),
}
LAYOUTS = {
    "plain": Case(f"{JOB} --loaders.local 1", mirrored=True),
    "averaged": Case(f"{JOB} --average.decay 0.9 --batch.per_step 2,5:3", 2),
    "own_optimizer": Case(f"{JOB} --job.kind own_optimizer --precision fp16"),
    "clipped": Case(f"{JOB} --optim.clip 0.1", 2, clips=True),
    "frozen_once": later(f"{JOB} --checkpoint.frozen_once true --average.decay 0.9", mirrored=True),
    "sharded": later(f"{JOB} --checkpoint.sharded true", ranks=2),
    "sharded_fsdp": later(
        f"{JOB} --parallel fsdp --checkpoint.sharded true --checkpoint.frozen_once true --average.decay 0.9"
        " --optim.clip 0.1",
        ranks=2,
        mirrored=True,
    ),
    "fsdp": Case(f"{JOB} --parallel fsdp", 2),
    "exact": Case(f"{JOB} --job.kind no_buffers --parallel exact --batch.per_step 3", 2),
    "lanes": Case(f"{JOB} --job.kind lanes --batch.per_step 3", 2, again="--steps 10"),
    "mix": Case(f"{JOB} --job.kind mix --batch.per_step 2"),
    "stream": later(f"{JOB} --job.kind stream --batch.partitions 2 --batch.per_step 2 --loaders.local 1"),
    "shards": later(
        f"{JOB} --job.shards data/tar --batch.partitions 2", ranks=2, again="--job.shards data/tar"
    ),
    "shards_mix": later(f"{JOB} {FOLDERS} --batch.partitions 2", again=FOLDERS, mirrored=True),
    "skipped_steps": later(f"{JOB} --skip_steps 2,7", mirrored=True),
}
PASTS = {
    "finished": Case(f"{JOB} --optim.schedule constant", past="finished"),
    "resumed": Case(JOB, past="resumed"),
    "gone_back": Case(JOB, past="gone_back", mirrored=True),
    "initialized": Case(JOB, past="initialized", mirrored=True),
    "upgraded": later(f"{JOB} --job.kind mix --average.decay 0.9", past="upgraded", mirrored=True),
}
CASES = RECIPES | LAYOUTS | PASTS
