"""A tiny model, its tokenizer and some chats, all made here."""

import json
import random
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from loader_workers.context import Context, active
from trainer import Data
from trainer.recipes.finetune import job

WORDS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "sechs": "six"}
CHATML = (
    "{% for m in messages %}{{ '<start>' + m.role + '\n' + m.content + '<end>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}


def make_tokenizer(template=CHATML):
    """Byte-level, with trimmed offsets, and with one token for two line breaks."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [f"{word} {word}" for word in (*WORDS, *WORDS.values(), "user", "assistant")] + ["\n\n"]
    specials, alphabet = ["<eos>", "<start>", "<end>"], pre_tokenizers.ByteLevel.alphabet()
    learner = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(texts, learner)
    core.post_processor = processors.ByteLevel(trim_offsets=True)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)


def save_model(folder, kind="llama", template=CHATML, dtype=torch.float32, **settings):
    tokenizer = make_tokenizer(template)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **SIZES | ids | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": one} for turn, one in enumerate(contents)]


def chats(count, seed=0):
    """Of one or two turns, in which the assistant translates."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        turns = [draw.sample(list(WORDS), draw.randint(1, 5)) for _ in range(draw.randint(1, 2))]
        contents = [" ".join(map(word, turn)) for turn in turns for word in (str, WORDS.get)]
        rows.append({"messages": chat(*contents)})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def plain_batch(tokenizer, rows):
    """Padded ids, mask and labels for `CHATML`, from the token ids alone."""
    start, end, assistant = tokenizer.convert_tokens_to_ids(["<start>", "<end>", "assistant"])
    sequences = [tokenizer.apply_chat_template(row["messages"], return_dict=False) for row in rows]
    ids = torch.zeros(len(rows), max(map(len, sequences)), dtype=torch.int64)
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)], mask[row, : len(sequence)] = torch.tensor(sequence), 1
        for at in range(len(sequence)):
            if sequence[at : at + 2] == [start, assistant]:
                answer = slice(at + 3, sequence.index(end, at) + 1)
                labels[row, answer] = ids[row, answer]
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@contextmanager
def opened(model, data, **options):
    """The job, its training set and its `Data`, as a loader has them."""
    recipe = job(str(model), data, **{"cache": model.parent / "cache"} | options)
    examples = recipe.train.factory()
    known = Data({"train": len(examples)}, recipe.learn(examples))
    token = active.set(Context(0, 0, {}, known.learned))
    try:
        yield recipe, examples, known
    finally:
        active.reset(token)
