"""Makes a little data for every recipe."""

import json
import random

import numpy as np
from PIL import Image

from tests.shard_files import SUFFIXES, tar_bytes, write_shards

WORDS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five"}


def sentences(count):
    draw = random.Random(count)
    return [draw.sample(list(WORDS), draw.randint(1, 4)) for _ in range(count)]


def write_corpus(prefix, count):
    for language, word in {"de": str, "en": WORDS.get}.items():
        text = "".join(" ".join(map(word, sentence)) + "\n" for sentence in sentences(count))
        prefix.with_suffix(f".{language}").write_text(text, encoding="utf-8")


def write_photos(folder, draw):
    members = []
    for name, colour in {"red": (190, 60, 60), "blue": (60, 60, 190)}.items():
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(10):
            path = folder / f"photos/{name}/{number}.jpg"
            Image.fromarray((draw.integers(-60, 60, (40, 44, 3)) + colour).astype(np.uint8)).save(path)
            members += [(f"{name}{number}.jpg", path.read_bytes()), (f"{name}{number}.txt", name.encode())]
    (folder / "photos.tar").write_bytes(tar_bytes(members))
    rows = [f"{path.relative_to(folder)},{path.parent.name}\n" for path in sorted(folder.glob("photos/*/*"))]
    (folder / "labels.csv").write_text("image,word\n" + "".join(rows))


def write_rows_in_every_format(folder):
    for suffix in SUFFIXES:
        write_shards(folder / suffix, suffix, [19, 0, 8], pad=1)


def write_data(folder):
    # Importing transformers takes seconds, which the tests in CI should not pay.
    from tests.trainer.recipes.finetune.tiny import chats, save_model, write_rows

    draw = np.random.default_rng(0)
    for name, count in {"a": 30, "b": 11, "valid": 4}.items():
        write_corpus(folder / name, count)
    documents = [{"text": " ".join(sentence)} for sentence in sentences(60)]
    (folder / "documents.jsonl").write_text("".join(json.dumps(one) + "\n" for one in documents))
    draw.integers(50, size=600).astype("<u2").tofile(folder / "tokens.bin")
    write_photos(folder, draw)
    np.savez(
        folder / "bags.npz", instances=draw.normal(size=(30, 3, 4)), labels=draw.integers(2, size=(30, 2))
    )
    np.savez(folder / "bag.npz", instances=draw.normal(size=(3, 4)))
    np.savez(folder / "shapes.npz", shapes=np.eye(8, dtype=np.uint8)[draw.integers(8, size=(30, 8))])
    pixels = draw.integers(256, size=(40, 16, 16), dtype=np.uint8)
    np.savez(folder / "images.npz", images=pixels, labels=np.arange(40) % 2)
    Image.fromarray(pixels[0]).save(folder / "image.png")
    write_rows_in_every_format(folder)
    save_model(folder / "llama", num_hidden_layers=1)
    write_rows(folder / "chats.jsonl", chats(12))
    write_rows(folder / "valid-chats.jsonl", chats(2, seed=1))
