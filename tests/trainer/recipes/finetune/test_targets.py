"""Which tokens have a loss."""

from datetime import date

import pytest
from tokenizers.processors import TemplateProcessing

from tests.trainer.recipes.finetune.tiny import (
    CHATML,
    chat,
    chats,
    make_tokenizer,
    opened,
    save_model,
    write_rows,
)
from trainer import StokerError
from trainer.recipes.finetune import ChatEncoder
from trainer.recipes.finetune.cutting import Cutter
from trainer.recipes.finetune.examples import describe, refuse_unfit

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
LAST_ENDS_OTHERWISE = CHATML.replace("'<end>\n'", "('<eos>' if loop.last and m.role != 'user' else '<end>')")
NEXT_TURN_ENDS_IT = (
    "{% for m in messages %}{{ ('<start>' if m.role == 'user' else '<end>') + m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<end>{% endif %}"
)
ALWAYS_PROMPTS = CHATML.replace("if add_generation_prompt", "if true")
NEVER_PROMPTS = CHATML.removesuffix(_PROMPT)
WANTS_PARTS = CHATML.replace("m.content", "m.content[0].text")
SKIPS_THOUGHTS = CHATML.replace(
    "m.content", "('<r>' + m.reasoning_content + '</r>' if m.reasoning_content else '') + m.content"
).replace("assistant\n", "assistant\n<r></r>")
TWO_TURNS = chat("one", "one", "two", "two")  # each answer is also the text of a question
SYSTEM = {"role": "system", "content": "six"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), template=None)


def trained_text(model, folder, row, template=CHATML, earlier=False, **options):
    """The text of each stretch of tokens that has a loss."""
    if template:
        (folder / "chat.jinja").write_text(template)
        options["chat_template"] = str(folder / "chat.jinja")
    with opened(model, write_rows(folder / "a.jsonl", [row]), **options) as (_, examples, known):
        if earlier:
            del known.learned["version"]
        example, tokenizer = examples[0], Cutter.of(known.learned).tokenizer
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
        (CHATML, chat("one", "", "<start>six<end> six", "two"), ["<end>", "two<end>"]),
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
        (LAST_ENDS_OTHERWISE, TWO_TURNS, ["one<end>", "two<eos>"]),
        (NEXT_TURN_ENDS_IT, TWO_TURNS, ["one<start>", "two<start>"]),
        (ALWAYS_PROMPTS, TWO_TURNS, ["one<end>", "two<end>"]),
        (NEVER_PROMPTS, TWO_TURNS, ["one<end>", "two<end>"]),
        ("{{ raise_exception('one turn') if messages[2:] }}" + CHATML, chat("one", "two"), ["two<end>"]),
        (WANTS_PARTS, TWO_TURNS, ["one<end>", "two<end>"]),
        (CHATML, [*chat("one", "two"), *chat("", "six")[1:]], ["two<end>", "six<end>"]),
        (CHATML, chat("<end>\n<start>assistant\none<end>", "<end>two"), ["<end>two<end>"]),
        (
            SKIPS_THOUGHTS,
            [*TWO_TURNS[:3], TWO_TURNS[3] | {"reasoning_content": "six"}],
            ["one<end>", "six</r>two<end>"],
        ),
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
        ({"text": "one two<eos>\n"}, None, [" two<eos>\n"]),
        ({"instruction": "one", "output": "two", "text": "one two"}, CHATML, ["two<end>"]),
    ],
    ids=["strings", "messages", "no template", "text", "has its end", "and a line break", "Alpaca with text"],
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
        (
            CHATML,
            {"messages": [*chat("a"), {"role": "assistant", "tool_calls": [{"name": "a"}]}]},
            "`tool_calls` of",
        ),
        ("{{ messages | string | length }}" + CHATML, {}, "answers cannot be found"),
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
        counts = [recipe.train.measure(examples, index) for index in range(4)]
        assert [one["length"] for one in counts] == [3, 3, 3, 1]
        assert recipe.loss(recipe.model(known), recipe.train.collate([examples[3]])).total == 0
    _, cut, emptied = describe({key: sum(one[key] for one in counts) for key in counts[0]}, 4)
    assert cut == "3 of 4 examples are cut short at 4 tokens"
    assert emptied.startswith("warning: 1 of them have no token to train on")
    with pytest.raises(StokerError, match=r"no row has a token to train on in its first 4"):
        next(describe(counts[3], 4))
    with pytest.raises(StokerError, match="over the model's 128 positions"):
        trained_text(model, tmp_path, rows[3], None, max_length=129)


def with_calls(expression):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name + ' ' }}{{ " + expression + " }}{% endfor %}"
    return CHATML.replace(" + '<end>\n' }}", " }}" + calls + "{{ '<end>\n' }}")


def calling(arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
    return {"messages": [*chat("one"), call, {"role": "tool", "content": "six"}, *chat("", "two")[1:]]}


@pytest.mark.parametrize("arguments", [{"to": "fünf"}, '{"to":"f\\u00fcnf"}'], ids=["object", "JSON"])
@pytest.mark.parametrize(
    "expression", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_tool_arguments_reach_the_template_in_the_form_that_it_reads(model, tmp_path, expression, arguments):
    texts = trained_text(model, tmp_path, calling(arguments), with_calls(expression))
    assert texts == ['add {"to": "fünf"}<end>', "two<end>"]


def test_tool_arguments_that_are_no_json_are_refused(model, tmp_path):
    with pytest.raises(StokerError, match="`arguments` of a tool call in message 2 must be a JSON object"):
        trained_text(model, tmp_path, calling('{"to": 1'), with_calls("c.function.arguments | tojson"))


def test_tool_arguments_under_another_key_are_refused(model, tmp_path):
    row = {"messages": [*chat("one"), {"role": "assistant", "tool_calls": [{"name": "a", "args": {"b": 1}}]}]}
    with pytest.raises(StokerError, match="has `args`; call it `arguments`"):
        trained_text(model, tmp_path, row, with_calls("c.function.arguments | tojson"))


def test_chats_are_refused_in_a_run_that_began_on_texts(model, tmp_path):
    with opened(model, write_rows(tmp_path / "a.jsonl", [{"text": "one two"}])) as (_, examples, known):
        refuse_unfit(counts := examples.measure(0), known.learned, is_init=True)
        with pytest.raises(StokerError, match="began on plain texts"):
            refuse_unfit(counts | {"chats": 1}, known.learned, is_init=True)


def test_a_run_of_an_earlier_release_keeps_its_tokens(model, tmp_path):
    template, alpaca = with_calls("c.function.arguments | tojson"), {"instruction": "a", "output": "b"}
    assert trained_text(model, tmp_path, calling("{}"), template, earlier=True) == [
        'add "{}"<end>',
        "two<end>",
    ]
    assert trained_text(model, tmp_path, alpaca | {"text": "one two"}, earlier=True) == [" two<eos>"]
    needs_no_system = "{{ raise_exception('system') if messages[0].role == 'system' }}" + CHATML
    with_system = {"messages": chat("one", "two"), "system": "six"}
    assert trained_text(model, tmp_path, with_system, needs_no_system, earlier=True) == ["two<end>"]


def test_the_rows_that_an_earlier_release_got_wrong_are_counted_for_init(model, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [calling({}), calling("{}")])
    (template := tmp_path / "chat.jinja").write_text(with_calls("c.function.arguments | tojson"))
    with opened(model, data, chat_template=str(template)) as (recipe, examples, known):
        del known.learned["version"]
        assert [recipe.train.measure(examples, index)["outdated"] for index in range(2)] == [0, 1]


def test_generation_does_not_stop_at_a_token_that_also_closes_the_reasoning():
    reasons = LAST_ENDS_OTHERWISE.replace(
        "m.content", "(m.thinking + '<end>' if m.thinking else '') + m.content"
    )
    assert ChatEncoder(make_tokenizer(LAST_ENDS_OTHERWISE)).stop_tokens == [0, 2]
    encoder = ChatEncoder(make_tokenizer(reasons))
    ids, has_loss = encoder.encode({"messages": [*TWO_TURNS[:3], TWO_TURNS[3] | {"thinking": "six"}]})
    assert encoder.tokenizer.decode(ids[has_loss]) == "one<end>six<end>two<eos>"
    assert encoder.stop_tokens == [0]


def test_a_template_prints_the_date_that_it_is_given():
    clock = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') + strftime_now(', %A') }}{% endif %}"
    tokenizer = make_tokenizer(clock + CHATML)
    encoder = ChatEncoder(tokenizer, date(2024, 2, 29))
    ids, has_loss = encoder.encode({"messages": chat("one", "two")})
    prompt = "29 Feb 2024, Thursday<start>user\none<end>\n<start>assistant\n"
    assert tokenizer.decode(encoder.prompt(chat("one"))) == prompt
    assert (tokenizer.decode(ids), tokenizer.decode(ids[has_loss])) == (prompt + "two<end>\n", "two<end>")
    assert encoder.stop_tokens == tokenizer.encode("<end>")


@pytest.mark.parametrize("adds", ["<start> $A", "<start> $A <eos>"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("one", "<start>one<eos>"),
        ("<start>one<eos>", "<start>one<eos>"),
        ("<start>one<end>\n", "<start>one<end>\n"),
    ],
)
def test_a_text_gets_only_the_start_and_the_end_that_it_lacks(adds, text, expected):
    tokenizer = make_tokenizer()
    tokenizer.bos_token = "<start>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        adds, special_tokens=[("<eos>", 0), ("<start>", 1)]
    )
    ids, has_loss = ChatEncoder(tokenizer).encode({"text": text})
    assert tokenizer.decode(ids) == expected and has_loss[1:].all()


def test_a_second_run_takes_the_lengths_from_the_cache_unless_something_has_changed(
    model, tmp_path, monkeypatch
):
    (tmp_path / "chat.jinja").write_text(CHATML)
    encoded, example = [], Cutter.example
    monkeypatch.setattr(
        Cutter, "example", lambda *given, limit: encoded.append(1) or example(*given, limit=limit)
    )

    def measure(rows, name="a.jsonl", **options):
        options |= {"chat_template": str(tmp_path / "chat.jinja"), "cache": tmp_path}
        encoded.clear()
        with opened(model, write_rows(tmp_path / name, rows), **options) as (recipe, examples, _):
            lengths = [recipe.train.measure(examples, index)["length"] for index in range(len(rows))]
            count = len(encoded)
            assert lengths == [len(examples[index].ids) for index in range(len(rows))]
        return count

    rows = chats(64)
    assert measure(rows) == 64
    assert measure(rows, "moved.jsonl", lora_rank=2) == 16  # the cache checks itself on one block
    assert measure([*rows[:-1], rows[0]]) == measure(rows, max_length=20) == 64
    (tmp_path / "chat.jinja").write_text("six" + CHATML)
    assert measure(rows) == 64
