import pytest

from tests.examples.ranks import in_one_process

BAD_LINES = ["plain words", '{"body": "a"}', '{"text": 3}', '{"text": ""}', '["a"]']


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return in_one_process("tests.examples.finetune_runs:main", tmp_path_factory.mktemp("finetune"))


def test_tied_weights_save_resume_and_load_back_into_transformers(runs):
    assert runs["resumes exactly"]
    assert runs["after"]["valid/perplexity"] < runs["before"]["valid/perplexity"] / 10
    assert runs["is tied"]
    assert runs["exported loss"] == pytest.approx(runs["after"]["valid/loss"], rel=1e-4)


@pytest.mark.parametrize("line", BAD_LINES)
def test_a_bad_line_is_refused_by_its_number(runs, line):
    assert "bad.jsonl, line 3: expected an object" in runs["refusals"][line]
