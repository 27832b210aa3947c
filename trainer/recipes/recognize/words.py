"""Three data sets of word images, which run in the loaders, and the encoding of words as class indices."""

from __future__ import annotations

import os
import random
import re
import string
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from loader_workers import SharedList, StokerError, current, require
from loader_workers.data.arrays import fingerprint
from loader_workers.data.images import SUFFIXES, ImageFiles
from loader_workers.data.tables import read_table

if TYPE_CHECKING:
    from PIL.Image import Image

PAD, END, UNKNOWN = -1, 0, 1  # PAD is never predicted, so it has no logit. The alphabet follows UNKNOWN
FOLDS = 10
MAX_WORD_LENGTH = 256
GLYPH_HEIGHT, GLYPH_WIDTH = 16, 8
# Matches a data row's cell but not a table's title, which may name a file too, but among other words.
IMAGE_OR_GLYPHS = re.compile(rf"\S+({'|'.join(map(re.escape, SUFFIXES))})|([0-9a-f]{{32}} *)+")


class Words:
    """Pairs of grey uint8 pixels and the class at each position. A subclass supplies the images."""

    def __init__(self, words: list[str], height: int, width: int) -> None:
        self.words, self.height, self.width = SharedList(words), height, width

    def image(self, index: int) -> Image:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pixels = fit(self.image(index), self.height, self.width)
        return pixels, encode(self.words[index], **current().learned)

    def fingerprint(self) -> str:
        return fingerprint(np.frombuffer("\n".join(self.words).encode(), np.uint8))


class Labelled(Words):
    """A table whose rows name an image file and give its word."""

    def __init__(self, table: Path, folder: Path, fold: int, train: bool, height: int, width: int) -> None:
        rows = read_fold(table, ("image", "file", "filename", "file_name", "path"), fold, train)
        super().__init__([row["word"] for row in rows.values()], height, width)
        paths = {line: folder / row["image"].replace("\\", "/") for line, row in rows.items()}
        try:
            self.files = ImageFiles(paths.values())
        except (StokerError, ValueError):
            line = next(line for line, path in paths.items() if not os.path.isfile(path))
            raise StokerError(
                f"{table}, line {line}: there is no file {paths[line]}; --job.images sets the folder"
            ) from None

    def image(self, index: int) -> Image:
        return self.files.read(index, "L")

    def fingerprint(self) -> str:
        return super().fingerprint() + self.files.fingerprint()


class Glyphs(Words):
    """A table that holds each letter's bitmap as 32 hex digits: top row first, high bit left."""

    def __init__(self, table: Path, fold: int, train: bool, height: int, width: int) -> None:
        rows = read_fold(table, ("glyphs",), fold, train)
        super().__init__([row["word"] for row in rows.values()], height, width)
        max_glyphs = width * GLYPH_HEIGHT // (height * GLYPH_WIDTH)
        for line, row in rows.items():
            letters = len(row["word"])
            if not re.fullmatch(rf"(?:[0-9a-fA-F]{{32}} *){{{letters}}}", row["glyphs"]):
                raise StokerError(
                    f"{table}, line {line}: {row['word']!r} needs {letters} glyphs of 32 hex digits"
                )
            if letters > max_glyphs:
                raise StokerError(
                    f"{table}, line {line}: only {max_glyphs} glyphs fit; raise --job.image_width"
                )
        self.bits = SharedList(bytes.fromhex(row["glyphs"]) for row in rows.values())

    def image(self, index: int) -> Image:
        rows = np.frombuffer(self.bits[index], np.uint8).reshape(-1, GLYPH_HEIGHT).T
        return require("PIL.Image", "images").fromarray(255 - 255 * np.unpackbits(rows, axis=1))

    def fingerprint(self) -> str:
        return super().fingerprint() + fingerprint(np.frombuffer(b"".join(self.bits), np.uint8))


class Rendered(Words):
    """Random letters and digits, so there is no lexicon to learn, drawn in Pillow's own font."""

    def __init__(self, count: int, seed: int, height: int, width: int) -> None:
        rng = random.Random(seed)
        characters = string.ascii_lowercase + string.digits
        words = ["".join(rng.choices(characters, k=rng.randint(2, 8))) for _ in range(count)]
        super().__init__(words, height, width)
        self.fonts = [require("PIL.ImageFont", "images").load_default(size) for size in range(22, 27)]

    def image(self, index: int) -> Image:
        word = self.words[index]
        rng = random.Random(f"{index} {word}")
        font, left, top = rng.choice(self.fonts), rng.randint(0, 4), rng.randint(-2, 1)
        ink, paper = rng.randint(0, 90), rng.randint(170, 255)
        image = require("PIL.Image", "images").new("L", (left + int(font.getlength(word)) + 4, 32), paper)
        require("PIL.ImageDraw", "images").Draw(image).text((left, top), word, ink, font)
        return image.rotate(rng.uniform(-2, 2), fillcolor=paper)


def read_fold(table: Path, column: Sequence[str], fold: int, train: bool) -> dict[int, dict[str, str]]:
    """Rows by line number: outside `fold` if `train`, else in it. Folds default to round-robin."""
    rows = {}
    all_rows = read_table(
        table,
        column,
        ("word", "label", "text"),
        optional=[("fold",)],
        is_data=lambda row: bool(IMAGE_OR_GLYPHS.fullmatch(row[column[0]].lower())),
    )
    for number, (line, row) in enumerate(all_rows):
        row["word"] = unicodedata.normalize("NFC", row["word"])
        if len(row["word"]) > MAX_WORD_LENGTH:
            raise StokerError(f"{table}, line {line}: a word may have {MAX_WORD_LENGTH} characters at most")
        if "\0" in row["word"]:
            raise StokerError(f"{table}, line {line}: the word {row['word']!r} holds a NUL; remove it")
        fold_match = re.fullmatch(r"([0-9]{1,9})(?:[.,]0+)?", row.get("fold", str(number % FOLDS)))
        if not fold_match:
            raise StokerError(f"{table}, line {line}: the fold {row['fold']!r} is not a whole number")
        if (int(fold_match[1]) != fold) == train:
            rows[line] = row
    if not rows:
        raise StokerError(f"{table} has no row {'outside' if train else 'in'} fold {fold} (--job.fold)")
    return rows


def fit(image: Image, height: int, width: int) -> np.ndarray:
    """Scale to `height`, then shrink to `width` or pad with black on the right."""
    used = min(max(round(image.width * height / image.height), 1), width)
    pixels = np.zeros((height, width), np.uint8)
    pixels[:, :used] = np.asarray(image.resize((used, height)))
    return pixels


def learn(words: Words) -> dict[str, Any]:
    return {
        "alphabet": "".join(sorted(set().union(*words.words))),
        "positions": 1 + max(map(len, words.words)),
    }


def encode(word: str, alphabet: str, positions: int) -> np.ndarray:
    """An unseen character, or the end of a word that is too long, becomes UNKNOWN and counts as a mistake."""
    classes = [UNKNOWN + 1 + alphabet.find(character) for character in word[: positions - 1]]
    classes.append(END if len(word) < positions else UNKNOWN)
    return np.array(classes + [PAD] * (positions - len(classes)), np.int64)


def decode(classes: list[int], alphabet: str) -> str:
    end = classes.index(END) if END in classes else len(classes)
    return "".join(f"\ufffd{alphabet}"[number - UNKNOWN] for number in classes[:end])
