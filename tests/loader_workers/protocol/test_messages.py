from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loader_workers.client.admission import mismatches
from loader_workers.protocol import messages
from loader_workers.protocol.nest import Malformed
from loader_workers.spec import DataSpec

counts = st.integers(0, 2**31)
permits = st.builds(
    messages.Permit,
    task=st.just("batch"),
    stream=st.text(),
    number=counts,
    epoch=counts,
    seed=st.integers(0, 2**63 - 1),
    ids=st.binary(max_size=4).map(lambda some: some * 8),
    values=st.dictionaries(st.text(), st.floats(allow_nan=False), max_size=2),
)
answers = st.builds(
    messages.Answer,
    counts,
    st.sampled_from(["slot", "frame", "error"]),
    st.binary(),
    counts,
    build_seconds=st.floats(0, 9),
    queued_seconds=st.floats(0, 9),
    skipped=st.lists(counts),
    footprint=st.builds(messages.Footprint, counts, counts, counts, st.booleans(), counts).map(
        messages.encode_record
    ),
)
FACTS = {"length": 3, "parts": [1, 2], "fingerprint": "f", "collate": "the default"}
any_message = st.one_of(
    st.builds(
        messages.Permits,
        st.text(),
        st.just([]),
        st.lists(st.builds(messages.Assignment, counts, counts, counts, permits), max_size=3),
        st.text(min_size=1),
        st.sampled_from([messages.PROBE, messages.NORMAL, messages.FIRST]),
    ),
    st.builds(messages.Status, st.dictionaries(st.text(), st.floats(0, 9)), st.floats(0, 9), st.booleans()),
    st.builds(messages.Cancel, st.lists(counts)),
    st.builds(messages.Connect, st.integers(1, 9)),
    st.builds(messages.Tickets, st.integers(1, 65535), st.just([bytes(16)] * 2), st.just([bytes(32)] * 2)),
    st.builds(messages.Answers, st.lists(answers, max_size=3)),
    st.builds(messages.Learned, st.binary()),
    st.builds(
        messages.Hello,
        st.just(messages.PROTOCOL),
        st.text(),
        st.integers(1, 99),
        streams=st.just({"train": FACTS}),
    ),
)


@given(any_message)
def test_a_message_arrives_as_sent(message):
    decoded = messages.decode(messages.encode(message))
    assert decoded == message and type(decoded) is type(message)


@settings(max_examples=400)
@given(any_message, st.lists(st.tuples(counts, st.integers(0, 255)), max_size=3), st.integers(0, 3))
def test_damaged_bytes_give_a_valid_message_or_one_kind_of_error(message, flips, cut):
    damaged = bytearray(messages.encode(message))
    for place, value in flips:
        damaged[place % len(damaged)] = value
    with suppress(Malformed):
        decoded = messages.decode(bytes(damaged[: len(damaged) - cut]))
        assert type(messages.decode(messages.encode(decoded))) is type(decoded)


@pytest.mark.parametrize(
    "header",
    [
        b"\xdd\xff\xff\xff\xff",  # claims four billion items
        b"\x91" * 5000,
        msgpack.packb(["Permits", ["", [], [[0, 0, 0, ["batch"]]]]]),  # lacks a required field
        msgpack.packb(["Answers", [[list(messages.Answer(0, "slot", size=-1))]]]),
        msgpack.packb(["Answers", [[list(messages.Answer(0, "slot", build_seconds=float("nan")))]]]),
        msgpack.packb(["Hello", list(messages.Hello(messages.PROTOCOL, "", 0))]),
        msgpack.packb(["Status", [{"train": "slow"}]]),
        msgpack.packb(["Cancel", [[[]]]]),
        msgpack.packb(["Tickets", [0, [], []]]),
        msgpack.packb(["Tickets", [1, [bytes(16)], [b""]]]),
        msgpack.packb(["Tickets", [1, [bytes(16)], []]]),
        msgpack.packb(["Exec", ["print()"]]),
    ],
    ids=range(12),
)
def test_a_malformed_header_is_refused(header):
    with pytest.raises(Malformed):
        messages.decode(header)


def test_an_older_peers_missing_fields_take_their_defaults_and_a_newer_peers_are_ignored():
    permit = messages.Permit("batch", "train", 7)
    for fields in list(permit)[:3], [*permit, "a later field"]:
        header = msgpack.packb(["Permits", ["session", [], [[1, 0, 0, fields, "another"]], "run", 1, "more"]])
        assert messages.decode(header) == messages.Permits("session", [], [(1, 0, 0, permit)], "run", 1)


def test_another_version_is_named_whatever_else_its_hello_holds():
    hello = messages.decode(msgpack.packb(["Hello", [2, {"new": "fields"}]]))
    assert mismatches(hello, DataSpec({}), {}) == [
        "the protocol version is 2 on the loader but 3 in this run"
    ]


@pytest.mark.parametrize("values", [{}, {"reading": 3}, {"reading": [0, 2, 2, False, 4, False, 0]}])
def test_a_permit_that_names_no_partition_is_malformed(values):
    permit = messages.Permit("batch", "train", values=values, plan="partitioned/1")
    with pytest.raises(Malformed):
        messages.decode(messages.encode(messages.Permits("", [], [messages.Assignment(0, 0, 0, permit)])))
