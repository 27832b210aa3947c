"""Which tokens have a loss."""

import pytest

from tests.trainer.recipes.finetune.tiny import CHATML, chat, opened, save_model, write_rows
from trainer import StokerError
from trainer.recipes.finetune.encoder import Encoder
from trainer.recipes.finetune.examples import describe

_PROMPT = "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
TRIMS = CHATML.replace("m.content", "(m.content | trim)")
MARKS = (
    "{% for m in messages %}{{ '<start>' + m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}{{ '<end>\n' }}{% endfor %}"
    + _PROMPT
)
DROPS_OLD_THOUGHTS = CHATML.replace("m.content", "(m.content if loop.last else m.content.split('|')[-1])")
ENDS_THE_CHAT = CHATML.replace("{% endif %}", "{% else %}<eos>{% endif %}")
MOVES_THE_SYSTEM_PROMPT = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex <= 2 %}"
    "{{ messages[0].content }}{% endif %}{{ m.content }}]{% else %}{{ ' ' + m.content + '<eos>' }}"
    "{% endif %}{% endfor %}"
)
NO_TOKENS = "{% for m in messages %}{{ m.role + ': ' + m.content + ';' }}{% endfor %}"
TWO_TURNS = chat("one", "one", "two", "two")  # each answer is also the text of a question
SYSTEM = {"role": "system", "content": "six"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), template=None)


def trained_text(model, folder, row, template=CHATML, **options):
    """The text of each stretch of tokens that has a loss."""
    if template:
        (folder / "chat.jinja").write_text(template)
        options["chat_template"] = str(folder / "chat.jinja")
    with opened(model, write_rows(folder / "a.jsonl", [row]), **options) as (_, examples, known):
        example, tokenizer = examples[0], Encoder.of(known.learned).tokenizer
    assert (example.ids[example.places[:-1] + 1] == example.targets[:-1]).all()
    stretches = []
    for place, target in zip(example.places, example.targets, strict=True):
        stretches += [[]] if place - 1 not in example.places else []
        stretches[-1].append(target)
    return [tokenizer.decode(stretch) for stretch in stretches]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (CHATML, [SYSTEM, *TWO_TURNS, *chat("three")], ["one<end>", "two<end>"]),
        (CHATML, chat("one", "", "two", "two  "), ["<end>", "two  <end>"]),
        (CHATML, chat("one", "one")[::-1], ["one<end>"]),
        (
            CHATML,
            [*chat("one"), {"role": "assistant", "content": "one", "weight": 0}, *chat("a", "b")],
            ["b<end>"],
        ),
        (CHATML, chat("one", "\n"), ["\n\n<end>"]),  # it merges with the line break before it
        (TRIMS, chat("one", " one\n", "two", "\ntwo "), ["one<end>", "two<end>"]),
        (MARKS, TWO_TURNS, ["one<end>", "two<end>"]),
        (DROPS_OLD_THOUGHTS, chat("one", "six|one", "two", "six|two"), ["one<end>", "six|two<end>"]),
        (ENDS_THE_CHAT, TWO_TURNS, ["one<end>", "two<end>"]),
        (MOVES_THE_SYSTEM_PROMPT, [SYSTEM, *TWO_TURNS], [" one<eos>", " two<eos>"]),
    ],
    ids=lambda value: "",
)
def test_the_loss_is_on_the_answers_and_their_end_of_turn(model, tmp_path, template, messages, expected):
    assert trained_text(model, tmp_path, {"messages": messages}, template) == expected


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"prompt": "one", "completion": "two"}, CHATML, ["two<end>"]),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, CHATML, ["two<end>"]),
        ({"prompt": "one ", "completion": "two"}, None, [" two<eos>"]),  # the space merges with the answer
        ({"text": "one two three"}, None, [" two three<eos>"]),
        ({"text": "one two<eos>"}, None, [" two<eos>"]),
    ],
    ids=["strings", "messages", "no template", "text", "text that has its end"],
)
def test_the_other_forms_of_a_row(model, tmp_path, row, template, expected):
    assert trained_text(model, tmp_path, row, template) == expected


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        (None, {}, "the model has none; give --job.chat_template"),
        (NO_TOKENS, {}, "could not learn to stop"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), {}, "`content` of message 1"),
        (CHATML, {"tools": [{"name": "add"}]}, "leaves out `tools`"),
        (CHATML, {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{}]}]}, "`tool_calls` of"),
        ("{{ messages | string | length }}" + CHATML, {}, "message 3 cannot be found"),
        ("{{ raise_exception('too long') if messages[2:] }}" + CHATML, {}, "template failed: too long"),
        (CHATML.replace("m.content", "m.content.split('|')[-1]"), {"messages": chat("a", "six|b")}, "'six'"),
        (CHATML, {"messages": [*chat("a"), {**chat("a", "b")[1], "thinking": "c"}]}, "`thinking` of"),
    ],
    ids=[
        "none",
        "no end",
        "no system",
        "no tools",
        "no calls",
        "unstable",
        "raises",
        "no thoughts",
        "no field",
    ],
)
def test_a_chat_that_the_template_cannot_show_is_refused(model, tmp_path, template, row, cause):
    with pytest.raises(StokerError, match=rf"a\.jsonl, line 1: .*{cause}"):
        trained_text(model, tmp_path, {"messages": [SYSTEM, *TWO_TURNS]} | row, template)


def test_long_examples_are_cut_short_and_counted(model, tmp_path):
    rows = [{"prompt": "one" + " one" * size, "completion": " two two"} for size in (0, 1, 2, 3)]
    data = write_rows(tmp_path / "a.jsonl", rows)
    with opened(model, data, max_length=4) as (recipe, examples, known):
        assert [len(examples[index].targets) for index in range(4)] == [3, 2, 1, 0]
        assert recipe.train.lengths(examples).tolist() == [3, 3, 3, 1]
        assert recipe.loss(recipe.model(known), recipe.train.collate([examples[3]])).total == 0
    _, cut, emptied = describe(known.learned, data, 4, 4)
    assert cut == "3 of 4 examples are cut short at 4 tokens"
    assert emptied.startswith("warning: 1 of them have no token to train on")
    assert not list(describe(known.learned, tmp_path / "other.jsonl", 4, 4))
    with pytest.raises(StokerError, match=r"no row of .* has a token to train on in its first 4"):
        trained_text(model, tmp_path, rows[3], None, max_length=4)
    with pytest.raises(StokerError, match="over the model's 128 positions"):
        trained_text(model, tmp_path, rows[3], None, max_length=129)
