"""`lm` and `classify` on shards."""

import io
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from PIL import Image

from loader_workers import StokerError, context
from loader_workers.command_line.job_function import JobFunction
from loader_workers.errors import BadRow
from tests.harness import reports, stoker, train
from tests.shard_files import tar_bytes
from tests.trainer.recipes.checks import final
from trainer import Data
from trainer.recipes import classify, lm

COLOURS = {"red": (190, 60, 60), "green tea": (60, 190, 60), "été": (60, 60, 190)}


def write_documents(path, documents, field="text"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({field: document}) + "\n" for document in documents))
    return path


def write_tar(path, samples):
    path.parent.mkdir(exist_ok=True)
    members = [(f"{n:03}.{name}", data) for n, sample in enumerate(samples) for name, data in sample.items()]
    path.write_bytes(tar_bytes(members))
    return path


def picture(seed, colour=(99, 99, 99), form="PNG"):
    pixels, file = np.random.default_rng(seed).integers(-60, 60, (8, 9, 3)) + colour, io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(file, form)
    return file.getvalue()


def rows_of(job, stream, learned=None):
    """As a loader would read them."""
    token = context.active.set(context.Context(0, 0, {}, learned or job.learn(None)))
    try:
        return list(job.all_streams()[stream].factory())
    finally:
        context.active.reset(token)


def test_lm_learns_documents_resumes_after_a_move_and_predicts_with_data_and_tokenizer_gone(tmp_path):
    words = ["</s>", "one", "two", "three", *map(str, range(60))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    data, moved, out = tmp_path / "data", tmp_path / "moved", tmp_path / "run"
    write_documents(data / "a.jsonl", [f"{n % 60} one two three" for n in range(300)], "body")
    tokenizer.save(str(data / "tokenizer.json"))
    small = "--job.context", 8, "--job.width", 32, "--job.layers", 1, "--optim.warmup", 5, "--optim.lr", 0.02
    options = *small, "--job.field", "body", "--job.held_out", 0.1, "--batch.tokens", 64, "--out", out
    train("lm", "--job.shards", data / "*.jsonl", "--job.tokenizer", data, *options, "--steps", 50)

    data.rename(moved)
    resumed = train(
        "lm", "--job.shards", moved / "*.jsonl", "--job.tokenizer", moved, "--out", out, "--steps", 52
    )
    assert "resuming at step 50 " in resumed.output
    shutil.rmtree(moved)
    assert stoker("predict", out, "--job.temperature", 0, stdin="7 one\n").stdout == "7 one two three\n"


def test_lm_has_each_byte_as_a_target_once_and_copies_of_a_document_on_one_side(tmp_path):
    documents = [f"document {n}".encode() for n in range(100)] * 2
    job = lm.job(shards=write_documents(tmp_path / "a.jsonl", map(bytes.decode, documents)), held_out=0.2)
    windows = {name: torch.from_numpy(np.stack(rows_of(job, name))) for name in ("train", "valid")}
    targets = [one[:, 1:][one[:, 1:] >= 0].tolist() for one in windows.values()]
    trained, validated = (bytes(one).split(b"\xff")[:-1] for one in targets)
    assert sorted(trained + validated) == sorted(documents)
    assert 20 < len(validated) < 60
    assert not set(trained) & set(validated)
    assert job.loss(job.model(Data({}, job.learn(None))), windows["valid"]).count == len(targets[1])


def test_lm_validates_on_a_bounded_part_of_the_corpus_or_on_all_of_its_own_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(lm.documents, "HELD_OUT_WINDOWS", 3)
    path = write_documents(tmp_path / "a.jsonl", [f"{n:03}" for n in range(100)])
    assert len(rows_of(lm.job(shards=path, held_out=0.5, context=4), "valid")) == 3
    own = lm.job(shards=path, valid=path, held_out=0.5, context=4)
    assert len(rows_of(own, "train")) == len(rows_of(own, "valid")) == 100
    assert lm.job(shards=path, held_out=0).valid is None
    with pytest.raises(StokerError, match="holds out none of so few documents"):
        lm.job(shards=path, held_out=1e-9).learn(None)


def test_lm_takes_a_field_of_ids(tmp_path):
    path = write_documents(tmp_path / "a.jsonl", [[300, 301], [302]], "ids")
    job = lm.job(shards=path, field="ids", vocabulary=303, held_out=0, context=4, length=2)
    assert sorted(rows_of(job, "train")[0][1:]) == [-100, 300, 301, 302]
    data = Data({}, job.learn(None))
    assert len(next(job.predict(job.model(data), data, iter(["302"]))).split()) == 3
    with pytest.raises(BadRow, match=r"a\.jsonl, line 2: it has the id 302, but the vocabulary has 302"):
        rows_of(lm.job(shards=path, field="ids", vocabulary=302, held_out=0), "train")
    with pytest.raises(StokerError, match="not the one that these weights were trained with"):
        rows_of(job, "train", data.learned | {"fingerprint": "another"})
    with pytest.raises(StokerError, match=r"a\.jsonl.*'text'.*ids"):
        lm.job(shards=path).learn(None)


def test_classify_learns_from_sorted_tars_and_predicts_with_them_gone(tmp_path):
    for number, (name, colour) in enumerate(COLOURS.items()):
        samples = [{"png": picture(seed, colour), "txt": name.encode()} for seed in range(20)]
        write_tar(tmp_path / f"data/{number}.tar", samples)
    (tmp_path / "new.png").write_bytes(picture(99, COLOURS["été"]))
    options = "--job.size", 40, "--job.width", 4, "--batch.size", 12, "--optim.lr", 0.01, "--steps", 80
    train("classify", "--job.shards", tmp_path / "data/{0..2}.tar", *options, "--out", tmp_path / "run")
    assert final(reports(tmp_path / "run"), "valid/accuracy") == 1
    shutil.rmtree(tmp_path / "data")
    assert stoker("predict", tmp_path / "run", stdin=f"{tmp_path}/new.png").stdout.startswith("été\t")


@pytest.mark.parametrize(
    ("members", "options", "classes"),
    [
        ({"cls": [b"10\r\n", b"9"], "txt": [b"a caption"] * 2}, {}, ["9", "10"]),
        ({"txt": [b"\xef\xbb\xbfdog\n", b"cat"]}, {}, ["cat", "dog"]),
        ({"json": [b'{"label": 1}', b'{"label": 0}']}, {}, ["0", "1"]),
        ({"json": [b'"dog"', b'"cat"']}, {}, ["cat", "dog"]),
        ({"a.json": [b'{"b": {"c": "y"}}', b'{"b": {"c": "x"}}']}, {"label": "a.json.b.c"}, ["x", "y"]),
        ({"cls": [b"01", b"0"]}, {"classes": ["3"]}, ["0", "1", "2"]),
        ({"cls": [b"1", b"0"]}, {"classes": ["dog", "cat"]}, ["dog", "cat"]),
    ],
)
def test_classify_finds_labels_as_people_store_them(tmp_path, members, options, classes):
    images = [{"JPG": picture(0, form="JPEG"), "mask.png": b""}, {"webp": picture(1, form="WEBP")}]
    samples = [image | {name: both[at] for name, both in members.items()} for at, image in enumerate(images)]
    path = write_tar(tmp_path / "a.tar", samples)
    job = classify.job(shards=path, valid=path, **options)
    assert list(job.learn(None)["classes"]) == classes
    assert [(pixels.shape, label) for pixels, label in rows_of(job, "valid")] == [
        ((64, 64, 3), n) for n in (1, 0)
    ]


def test_classify_never_trains_on_held_out_images(tmp_path):
    path = write_tar(tmp_path / "a.tar", [{"png": picture(n), "cls": b"%d" % n} for n in range(40)])
    job = classify.job(shards=path, classes=["40"])
    trained, validated = ([label for _, label in rows_of(job, name)] for name in ("train", "valid"))
    assert sorted(trained + validated) == list(range(40))
    assert 2 < len(validated) < 16
    with pytest.raises(StokerError, match="40 labels in 40 samples"):
        classify.job(shards=path).learn(None)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"png": b"nonsense", "cls": b"0"}, "the file is not an image"),
        ({"cls": b"0"}, "it must have one image, but its members are cls"),
        ({"png": picture(0), "json": b'{"kind": 1}'}, "it has no number or name at cls or json.label"),
        ({"png": picture(0), "json": b"{"}, "its json cannot be read"),
        ({"png": picture(0), "cls": b"2"}, "the run was not started with a class '2'"),
    ],
)
def test_classify_names_a_bad_sample(tmp_path, sample, message):
    path = write_tar(tmp_path / "a.tar", [{"png": picture(0), "cls": b"1"}, sample])
    with pytest.raises(BadRow, match=rf"a\.tar.*001.*: {message}"):
        rows_of(classify.job(shards=path, valid=path, classes=["2"]), "train")


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("lm", {"shards": "a", "text": "b"}, "give --job.text or --job.shards, not both"),
        ("lm", {"tokenizer": "a"}, "--job.tokenizer needs --job.shards"),
        ("lm", {"text": "a", "field": "b"}, "--job.field needs --job.shards"),
        ("lm", {"valid": "s3://a/b"}, "a URL in --job.valid needs --job.shards"),
        ("lm", {"shards": "a", "raw_json": "true"}, "--job.raw_json is for --job.text"),
        ("lm", {"shards": "s3://key:secret@a/b"}, "--job.shards has a password"),
        ("classify", {"shards": "a", "valid": "s3://a/b.tar?token=secret"}, "--job.valid has a password"),
        ("classify", {"shards": "a", "images": "b"}, "not both"),
        ("classify", {"shards": "a", "valid_images": "b"}, "give tars as --job.valid"),
        ("classify", {"images": "a", "valid": "b"}, "give --job.valid_images"),
        ("classify", {"images": "a", "classes": "5"}, "--job.classes needs --job.shards"),
        ("classify", {"shards": "a", "classes": "cat,dog"}, r"as in \[cat,dog\]"),
    ],
)
def test_impossible_options_are_named(recipe, options, message):
    with pytest.raises(StokerError, match=message) as refusal:
        JobFunction(recipe).call({f"job.{name}": value for name, value in options.items()})
    assert "secret" not in str(refusal.value)


def test_a_url_is_saved_as_it_is_and_a_glob_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = JobFunction("lm").call({"job.shards": "s3://a/{0..9}.tar", "job.valid": "b/*.tar"}).options
    assert (options["job.shards"], options["job.valid"]) == ("s3://a/{0..9}.tar", f"{tmp_path}/b/*.tar")
