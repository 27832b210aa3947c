from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_workers import wire
from loader_workers.builder import Source
from loader_workers.nest import Malformed
from loader_workers.socket_feed import mismatches

counts = st.integers(0, 2**31)
permits = st.builds(
    wire.Permit,
    task=st.just("batch"),
    stream=st.text(),
    number=counts,
    epoch=counts,
    seed=st.integers(0, 2**63 - 1),
    ids=st.binary(max_size=4).map(lambda some: some * 8),
    values=st.dictionaries(st.text(), st.floats(allow_nan=False), max_size=2),
)
answers = st.builds(
    wire.Answer,
    counts,
    st.sampled_from(["slot", "frame", "error"]),
    st.binary(),
    counts,
    build_seconds=st.floats(0, 9),
    queued_seconds=st.floats(0, 9),
    skipped=st.lists(counts),
)
FACTS = {"length": 3, "parts": [1, 2], "fingerprint": "f", "collate": "the default"}
messages = st.one_of(
    st.builds(
        wire.Permits,
        st.text(),
        st.just([]),
        st.lists(st.builds(wire.Order, counts, counts, counts, permits), max_size=3),
    ),
    st.builds(wire.Answers, st.lists(answers, max_size=3)),
    st.builds(wire.Learned, st.binary()),
    st.builds(
        wire.Hello, st.just(wire.PROTOCOL), st.text(), st.integers(1, 99), streams=st.just({"train": FACTS})
    ),
)


@given(messages)
def test_a_message_arrives_as_sent(message):
    decoded = wire.decode(wire.encode(message))
    assert decoded == message and type(decoded) is type(message)


@settings(max_examples=400)
@given(messages, st.lists(st.tuples(counts, st.integers(0, 255)), max_size=3), st.integers(0, 3))
def test_damaged_bytes_give_a_valid_message_or_one_kind_of_error(message, flips, cut):
    damaged = bytearray(wire.encode(message))
    for place, value in flips:
        damaged[place % len(damaged)] = value
    with suppress(Malformed):
        decoded = wire.decode(bytes(damaged[: len(damaged) - cut]))
        assert type(wire.decode(wire.encode(decoded))) is type(decoded)


@pytest.mark.parametrize(
    "header",
    [
        b"\xdd\xff\xff\xff\xff",  # claims four billion items
        b"\x91" * 5000,
        msgpack.packb(["Permits", ["", [], [[0, 0, 0, ["batch"]]]]]),
        msgpack.packb(["Answers", [[list(wire.Answer(0, "slot", size=-1))]]]),
        msgpack.packb(["Answers", [[list(wire.Answer(0, "slot", build_seconds=float("nan")))]]]),
        msgpack.packb(["Hello", list(wire.Hello(wire.PROTOCOL, "", 0))]),
        msgpack.packb(["Exec", ["print()"]]),
    ],
    ids=range(7),
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(Malformed):
        wire.decode(header)


def test_another_version_is_named_whatever_else_its_hello_holds():
    hello = wire.decode(msgpack.packb(["Hello", [7, {"new": "fields"}]]))
    assert mismatches(hello, Source({}), {}) == ["the protocol version is 7 on the loader but 2 in this run"]
