"""Both ends of a data connection, on real sockets."""

import os
import select
import socket
import threading
from contextlib import ExitStack, closing
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest

from loader_workers.protocol.messages import Answer
from loader_workers.transfer import channel
from loader_workers.transfer.channel import Channel
from loader_workers.transfer.receivers import Receivers
from loader_workers.transfer.senders import Senders
from tests.harness import wait_until

BATCH = np.random.default_rng(0).integers(256, size=(5 << 19) + 3, dtype=np.uint8)


@pytest.fixture(params=[False, True], ids=["plain", "encrypted"])
def senders(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield (senders := Senders(listener, encrypts=request.param))
        senders.flush(5)


def connect(senders, tickets):
    receivers = Receivers("127.0.0.1", tickets, lambda: None, senders._encrypts)
    for _ in tickets.tickets:
        select.select([senders.listener], [], [])
        senders.accept()
    wait_until(lambda: receivers.is_open or receivers.open_error)
    receivers.outbox = senders.outboxes[b"rank"]
    wait_until(lambda: receivers.outbox.threads)
    return closing(receivers)


def test_batches_arrive_in_their_slots_over_several_connections(senders):
    with connect(senders, senders.tickets_for(b"rank", 3)) as receivers:
        slots = {number: np.zeros(4 << 20, np.uint8) for number in range(12)}
        receivers.slots |= slots
        assert all(receivers.outbox.send(Answer(n, "frame", size=len(BATCH) - n), BATCH[n:]) for n in slots)
        wait_until(lambda: len(receivers.answers) == len(slots))
    for answer in receivers.answers:
        assert np.array_equal(slots.pop(answer.attempt)[: answer.size], BATCH[answer.attempt :])
    wait_until(lambda: not receivers.outbox.send(Answer(0, "frame", size=0), b""))  # it sees the hang-up


def test_no_batch_is_lost_to_connections_that_the_rank_has_just_closed(senders):
    with connect(senders, senders.tickets_for(b"rank", 2)):
        pass
    with connect(senders, senders.tickets_for(b"rank", 1)) as receivers:
        receivers.slots |= {number: np.zeros(10, np.uint8) for number in range(20)}
        assert all(
            receivers.outbox.send(Answer(number, "frame", size=10), BATCH[:10]) for number in range(20)
        )
        wait_until(lambda: len(receivers.answers) == 20)


def test_a_host_that_can_start_no_thread_turns_the_connection_away(senders, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError))
    with socket.create_connection(senders.listener.getsockname()) as rank:
        senders.accept()
        assert rank.recv(1) == b""


def test_a_ticket_opens_one_connection(senders):
    tickets = senders.tickets_for(b"rank", 1)
    with connect(senders, tickets) as first, connect(senders, tickets) as second:
        assert first.is_open and not second.is_open and senders.refused == 1


@pytest.mark.parametrize("attempt", [0, 1], ids=["too-large", "not-asked-for"])
def test_a_batch_that_fits_no_slot_ends_the_connection_and_writes_nothing(senders, attempt):
    with connect(senders, senders.tickets_for(b"rank", 1)) as receivers:
        receivers.slots[0] = slot = np.zeros(100, np.uint8)
        receivers.outbox.send(Answer(attempt, "frame", size=len(BATCH)), BATCH)
        assert "fits no slot" in wait_until(lambda: receivers.error) and not slot.any()


def test_connections_with_no_ticket_keep_no_rank_out(senders, monkeypatch):
    monkeypatch.setattr("loader_workers.transfer.senders._MAX_OPENING", 3)
    monkeypatch.setattr("loader_workers.transfer.senders.OPEN_SECONDS", 600)
    senders._room = threading.Semaphore(1)
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(senders.listener.getsockname())) for _ in "abcde"
        ]
        for _ in silent:
            senders.accept()
        with connect(senders, senders.tickets_for(b"rank", 1)) as receivers:
            assert receivers.is_open and [one.recv(1) for one in silent[:3]] == [b""] * 3


@pytest.mark.parametrize("senders", [True], indirect=True)
def test_a_ticket_without_its_key_gets_no_batch_even_by_sending_the_hosts_proof_back(senders):
    (ticket,) = senders.tickets_for(b"rank", 1).tickets
    with socket.create_connection(senders.listener.getsockname()) as stranger:
        senders.accept()
        stranger.sendall(ticket)
        stranger.sendall(stranger.recv(32, socket.MSG_WAITALL))
        assert stranger.recv(1) == b"" and senders.refused == 1


@pytest.mark.parametrize("senders", [True], indirect=True)
def test_a_long_connection_changes_its_cipher(senders, monkeypatch):
    monkeypatch.setattr(channel, "_PIECES_PER_CIPHER", 2)
    pairs = islice(channel._ciphers_and_nonces(bytes(32), "host"), 6)
    assert len({cipher.encrypt(bytes(12), b"", None) for cipher, _ in pairs}) == 3
    with connect(senders, senders.tickets_for(b"rank", 1)) as receivers:
        receivers.slots[0] = slot = np.zeros_like(BATCH)
        receivers.outbox.send(Answer(0, "frame", size=len(BATCH)), BATCH)
        assert wait_until(lambda: receivers.answers) and np.array_equal(slot, BATCH)


def over_the_wire(key, change):
    """What arrives of two records if `change` is applied to their bytes, and those bytes."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sender = Channel(ours, "host", key)
        sender.send(b"the first record")
        sender.send(b"and a second one")
        wire = theirs.recv(1000)
        ours.sendall(change(wire))
        ours.shutdown(socket.SHUT_WR)
        Channel(theirs, "rank", key).receive_into(arrived := bytearray(16))
    return arrived, wire


def test_with_a_key_the_wire_shows_nothing():
    arrived, wire = over_the_wire(os.urandom(32), bytes)
    assert arrived == b"the first record" and b"record" not in wire


@pytest.mark.parametrize(
    "change",
    [
        lambda wire: bytes([wire[0] ^ 1]) + wire[1:],
        lambda wire: wire[32:] + wire[:32],
        lambda wire: wire[:20],
    ],
    ids=["changed", "reordered", "cut"],
)
def test_with_a_key_no_damaged_piece_is_accepted(change):
    with pytest.raises(ConnectionError):
        over_the_wire(os.urandom(32), change)


def test_closing_ends_a_thread_that_is_in_the_middle_of_a_batch(senders):
    before = set(threading.enumerate())
    with connect(senders, senders.tickets_for(b"rank", 1)) as receivers:
        receivers.slots[0] = np.zeros(len(BATCH), np.uint8)
        receivers.outbox.send(Answer(0, "frame", size=len(BATCH)), BATCH[: 1 << 20])
        wait_until(lambda: not receivers.slots)
    assert not any(one.name == "stoker-receiver" for one in set(threading.enumerate()) - before)
    assert not receivers.answers
