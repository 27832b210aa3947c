import json
import os
import pickle
import types

import numpy as np
import pytest
import tokenizers
from tokenizers import models, pre_tokenizers, processors

from loader_workers.data.shards import Tokenizer
from loader_workers.errors import BadRow, StokerError
from tests.loader_workers.data.shards.in_memory import Lists

PIECES = ["<unk>", "</s>", "<stop>", "a", "b", "<", "/", "s", ">"]


def tokens(value, tokenizer=None):
    return next(iter(Lists([{"text": value}]).tokenize(tokenizer)))["tokens"].tolist()


@pytest.fixture
def saved(tmp_path):
    """A tokenizer that was saved to cut, pad and add a token, as BERT's often are."""
    tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<stop> $A", special_tokens=[("<stop>", 2)])
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=9)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_bytes_end_with_one_that_utf8_never_uses():
    assert tokens("é") == tokens("\ufeffé".encode()) == [0xC3, 0xA9, 0xFF]
    assert (Tokenizer().size, Tokenizer().decode(np.array([0xC3, 0xA9]))) == (256, "é")


@pytest.mark.parametrize("ids", [[300, 0], np.array([300, 0], np.uint16), []])
def test_ids_are_used_as_they_are(ids):
    assert tokens(ids) == list(ids)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *(
            (value, "must be text or a list of token ids")
            for value in (None, 7, [0.5], [-1], [[1], []], ["a"])
        ),
        (b"a\xe9", "not UTF-8, at byte 2"),
        ("a\ud800", "character 2 of the text is half a surrogate pair"),
    ],
)
def test_what_is_no_document_is_a_bad_row(value, message):
    with pytest.raises(BadRow, match=f"^shard 0, row 0: .*{message}"):
        tokens(value)


def test_a_mistyped_field_is_named_with_the_right_one():
    with pytest.raises(BadRow, match=r"no field 'txet', only id, text; did you mean text\?"):
        list(Lists([{"id": 1, "text": "a"}]).tokenize(field="txet"))


def test_every_form_of_a_tokenizer_gives_the_whole_document_and_nothing_else(saved):
    own = tokenizers.Tokenizer.from_file(str(saved))
    wrapped = types.SimpleNamespace(backend_tokenizer=own, eos_token_id=1)
    loaded = Tokenizer(saved)
    forms = [str(saved), saved.parent, own, wrapped, loaded.json]
    for tokenizer in *map(Tokenizer, forms), pickle.loads(pickle.dumps(loaded)):
        assert tokens("a b a b ?", tokenizer) == [3, 4, 3, 4, 0, 1]
        assert tokens("a </s>", tokenizer) == [3, 5, 6, 7, 8, 1]
        assert (tokenizer.size, tokenizer.fingerprint()) == (9, loaded.fingerprint())
    assert own.truncation


def test_the_fingerprint_follows_the_content_and_the_end_token(saved):
    before = Tokenizer(saved).fingerprint()
    assert Tokenizer(saved, end="<stop>").fingerprint() != before
    saved.write_text(saved.read_text().replace('"b"', '"c"'))
    assert Tokenizer(saved).fingerprint() != before


@pytest.mark.parametrize("token", ["<stop>", {"content": "<stop>"}])
def test_the_config_beside_it_names_the_end_token(saved, token):
    saved.with_name("tokenizer_config.json").write_text(json.dumps({"eos_token": token}))
    assert tokens("a", saved) == [3, 2]


def test_a_function_or_an_object_with_encode_serves():
    assert tokens("ab", Tokenizer(lambda text: [len(text)], end=0)) == [2, 0]
    assert tokens("ab", types.SimpleNamespace(encode=lambda text: [], eos_id=lambda: 5)) == [5]
    with pytest.raises(StokerError, match="names no token to end a document"):
        Tokenizer(len)


def test_an_unusable_tokenizer_is_named(saved):
    with pytest.raises(StokerError, match="has no token 9 to end"):
        Tokenizer(saved, end=9)
    with pytest.raises(StokerError, match=r"missing\.json: No such file"):
        Tokenizer("missing.json")
    saved.write_text('{"a": 0}')
    with pytest.raises(StokerError, match=r"tokenizer\.json is not a Hugging Face tokenizer\.json"):
        Tokenizer(saved)


def test_tokenizing_starts_no_thread(saved):
    before = set(os.listdir("/proc/self/task"))
    tokens("a b " * 1000, saved)
    assert set(os.listdir("/proc/self/task")) <= before


def test_a_name_on_the_hub_is_downloaded(saved, monkeypatch):
    saved.with_name("tokenizer_config.json").write_text('{"eos_token": "<stop>"}')
    files = {("someone/model", path.name): str(path) for path in saved.parent.iterdir()}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *key: files[key])
    assert tokens("a", "someone/model") == [3, 2]
    with pytest.raises(StokerError, match="someone/else is not a file or a folder, and the Hugging Face Hub"):
        Tokenizer("someone/else")
