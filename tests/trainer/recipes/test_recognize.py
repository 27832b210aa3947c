import numpy as np
import pytest
import torch
from PIL import Image

from loader_workers import StokerError
from tests.harness import reports, stoker, train
from tests.trainer.recipes.checks import final, resumes_exactly
from trainer.recipes.recognize import accuracies, job
from trainer.recipes.recognize.words import END, PAD, UNKNOWN, Glyphs, Labelled, Rendered, decode, encode
from trainer.storage.checkpoint import Checkpoint

SMALL = "--job.image_width", 32, "--job.width", 16, "--batch.size", 16
HALF = "ff" * 8, "00" * 8


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    """Two letters share a glyph, so only a reader that looks at the neighbours can tell them apart."""
    shapes = {"a": HALF[0] + HALF[1], "b": HALF[1] + HALF[0], "x": "0f" * 16, "y": "0f" * 16}
    rows = [f"{word}\t{' '.join(map(shapes.get, word))}\n" for word in ("ax", "by", "bba") * 20]
    path = tmp_path_factory.mktemp("glyphs") / "words.tsv"
    path.write_text("word\tglyphs\n" + "".join(rows))
    return path


def test_it_beats_the_per_letter_baseline(glyphs, tmp_path):
    train("recognize", "--job.glyphs", glyphs, *SMALL, "--steps", 60, "--optim.lr", 0.02, "--out", tmp_path)
    assert final(reports(tmp_path), "baseline/word_accuracy") == pytest.approx(2 / 3)
    assert final(reports(tmp_path), "baseline/character_accuracy") == pytest.approx(6 / 7)
    assert final(reports(tmp_path), "valid/word_accuracy") == 1


def test_it_learns_a_table_of_images_and_predicts_with_the_table_gone(tmp_path):
    table, out = tmp_path / "labels.csv", tmp_path / "run"
    rows, columns = np.indices((20, 50)) // 3
    for name, pattern in {"rows": rows, "columns": columns, "squares": rows + columns}.items():
        Image.fromarray(pattern % 2 == 0).save(tmp_path / f"{name}.png")
    table.write_text("File;Label\n" + "rows.png;007\ncolumns.png;NA\nsquares.png;né\n" * 10)
    train("recognize", "--job.labels", table, *SMALL, "--steps", 60, "--optim.lr", 0.02, "--out", out)
    table.unlink()
    lines = f"{tmp_path}/rows.png\n\n{tmp_path}/columns.png\n{tmp_path}/squares.png"
    assert stoker("predict", out, stdin=lines).stdout == "007\n\nNA\nné\n"


def test_a_resume_changes_nothing_and_validates_at_once(glyphs, tmp_path):
    out = resumes_exactly(tmp_path, "recognize", "--job.glyphs", glyphs, *SMALL, at=5)
    assert 5 in [report["step"] for report in reports(out) if "valid/word_accuracy" in report]


def test_a_bootstrap_run_keeps_the_sample_that_it_trains_on(glyphs, tmp_path):
    train("recognize", "--job.glyphs", glyphs, "--job.bootstrap", 7, *SMALL, "--steps", 1, "--out", tmp_path)
    kept = Checkpoint.open(tmp_path / "checkpoints/latest").state()["job"]["bootstrap"].tolist()
    drawn = job(bootstrap=7).train.sampler.ids(np.arange(54), [54], epoch=3, seed=1)
    assert sorted(kept) == sorted(drawn)
    assert 27 < len(set(kept)) < 44


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_trains_in_half_precision(glyphs, tmp_path, precision):
    options = "--steps", 12, "--batch.size", 4, "--optim.lr", 0.02, "--precision", precision
    train("recognize", "--job.glyphs", glyphs, *SMALL, *options, "--out", tmp_path)
    losses = [report["valid/loss"] for report in reports(tmp_path) if "valid/loss" in report]
    assert losses[-1] < losses[0]


def test_a_word_needs_its_end_and_a_character_does_not():
    targets = torch.tensor([[2, 3, END, PAD]] * 3 + [[2, 2, 2, END]])
    answers = torch.tensor([[2, 3, END, 4], [2, 3, 4, END], [2, 4, END, END], [2, 2, 2, END]])
    scores = {name: (int(right), int(count)) for name, (right, count) in accuracies(answers, targets).items()}
    assert scores == {"word_accuracy": (2, 4), "character_accuracy": (8, 9)}


def test_what_training_never_saw_is_unknown():
    assert encode("b", "ab", 3).tolist() == [3, END, PAD]
    assert encode("az", "ab", 3).tolist() == [2, UNKNOWN, END]
    assert encode("abab", "ab", 3).tolist() == [2, 3, UNKNOWN]
    assert decode([3, UNKNOWN, 2, END, 3], "ab") == "b\ufffda"


def test_a_glyph_has_its_top_row_first_and_its_high_bit_left(tmp_path):
    table = tmp_path / "words.tsv"
    table.write_text(f"fold\tword\tglyphs\n3.0\tab\t80{'00' * 15} {'00' * 15}02\n1\tc\t{'00' * 16}\n")
    held_out, training = (Glyphs(table, 3, train, 16, 32) for train in (False, True))
    assert (held_out.words, training.words) == (["ab"], ["c"])
    assert np.argwhere(np.array(held_out.image(0)) == 0).tolist() == [[0, 0], [15, 14]]


def test_rendered_words_have_ink_and_repeat_exactly():
    first, second = (Rendered(3, 0, 16, 128) for _ in range(2))
    darkest, lightest = first.image(2).getextrema()
    assert lightest - darkest >= 70
    assert first.image(2).tobytes() == second.image(2).tobytes()
    assert not set(first.words) & set(Rendered(3, 1, 16, 128).words)


def test_a_table_from_windows_or_macos_gives_the_same_words(tmp_path):
    (tmp_path / "crops").mkdir()
    Image.new("L", (4, 4), 9).save(tmp_path / "crops/a.png")
    (tmp_path / "labels.csv").write_text("image,word\ncrops\\a.png,ne\u0301\n")
    words = Labelled(tmp_path / "labels.csv", tmp_path, 0, False, 16, 32)
    assert (words.words, words.image(0).getpixel((0, 0))) == (["né"], 9)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,word\nb.png,x", r", line 2: there is no file .*b\.png"),
        ("image,word\nb\0.png,x", ", line 2: there is no file"),
        ("word,image\nx\0,b.png", ", line 2: the word .* holds a NUL"),
        ("a.png,x\nimage,word\nb.png,y", ", line 1: a row of data above the header, which is on line 2"),
        (f"a,{'0' * 32}\nword,glyphs\nb,{'0' * 32}", ", line 1: a row of data above the header"),
        ("Cut from page.png,2024\nimage,word\nb.png,x", ", line 3: there is no file"),
        ("image,word,fold\nb.png,x,first", ", line 2: the fold 'first' is not a whole number"),
        ("image,word,fold\nb.png,x,1", " has no row in fold 0"),
        ("image,word\nb.png," + "x" * 257, ", line 2: a word may have 256 characters at most"),
        ("word,glyphs\nab," + "0" * 32, ", line 2: 'ab' needs 2 glyphs of 32 hex digits"),
        ("word,glyphs\nabcde," + "0" * 160, ", line 2: only 4 glyphs fit"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, content, message):
    table = tmp_path / "table.csv"
    table.write_text(content)
    with pytest.raises(StokerError, match=f"table.csv{message}"):
        Glyphs(table, 0, False, 16, 32) if "glyphs" in content else Labelled(
            table, tmp_path, 0, False, 16, 32
        )


@pytest.mark.parametrize("train", [False, True])
def test_joined_tables_give_the_folds_of_one_table(tmp_path, train):
    header, rows = "word,glyphs\n", [f"{letter},{'0' * 32}\n" for letter in "abcdefghijkl"]
    (tmp_path / "one.csv").write_text("".join([header, *rows]))
    (tmp_path / "joined.csv").write_text("".join([header, *rows[:5], header, *rows[5:]]))
    one, joined = (Glyphs(tmp_path / name, 0, train, 16, 32) for name in ("one.csv", "joined.csv"))
    assert (joined.words, joined.fingerprint()) == (one.words, one.fingerprint())
