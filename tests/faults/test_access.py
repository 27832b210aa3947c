"""Access control, and what becomes of messages that break the rules. Every peer is this test's own."""

import random
import signal
import socket
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import msgpack
import numpy as np
import psutil
import pytest
import zmq

from loader_workers import BatchQueue, StokerError, Stream
from loader_workers.client.connection import Connection
from loader_workers.client.open_feed import open_feed
from loader_workers.fleet.waiting import Timeouts
from loader_workers.protocol import messages, nest
from loader_workers.protocol.addresses import split_address
from loader_workers.protocol.keys import Keys, make_keys
from loader_workers.server.builder import Builder
from loader_workers.spec import DataSpec
from tests.faults.injector import metric
from tests.harness import DEADLINE_SECONDS, same_weights, stoker, wait_until
from tests.jobs import fragile

PERMIT = messages.Permit("batch", "train", ids=np.arange(4).tobytes())


@pytest.fixture
def context():
    context = zmq.Context()
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.RCVTIMEO, 1000 * DEADLINE_SECONDS)
    yield context
    context.destroy(0)


def dial(context, address, keys=None):
    client = context.socket(zmq.DEALER)
    client.setsockopt(zmq.PROBE_ROUTER, 1)
    if keys:
        keys.secure_client(client)
    client.connect(address)
    return client


def permits(session, *some):
    return messages.encode(
        messages.Permits(session, [], [messages.Assignment(n, 0, 0, one) for n, one in enumerate(some)])
    )


def next_answers(client):
    """A host's `Status` may come in between."""
    while not isinstance(message := messages.decode(client.recv_multipart()[0]), messages.Answers):
        pass
    return message.answers


def dropped(host):
    return metric(host.url, "loader_dropped_messages_total")


def assert_serves(context, host):
    client = dial(context, host.address)
    client.send(permits(messages.decode(client.recv()).session, PERMIT))
    assert next_answers(client)[0].outcome == "frame"


def test_keys_admit_a_run_and_reach_no_log_or_file(injector, undisturbed):
    keys = injector.folder / "keys"
    printed = stoker("keygen", keys).output
    host = injector.host("--keys", keys)
    injector.train("--loaders.connect", host.address, "--keys", keys, ranks=2)
    assert same_weights(injector.out, undisturbed(ranks=2))
    written = [(printed + injector.output).encode()]
    written += [one.read_bytes() for one in injector.out.rglob("*") if one.is_file()]
    secrets = [one.read_bytes().strip() for one in keys.iterdir()]
    assert len(secrets) == 4 and not any(secret in text for secret in secrets for text in written)
    assert {one.stat().st_mode & 0o777 for one in keys.glob("*_secret")} == {0o600}


def test_a_client_without_the_key_gets_nothing(injector, context):
    make_keys(keys := injector.folder / "keys")
    host, right = injector.host("--keys", keys), Keys.read(keys, "trainer")
    admitted = dial(context, host.address, right)
    session = messages.decode(admitted.recv()).session
    knows_the_hosts_public_key = Keys(zmq.curve_keypair()[1], right.peer)
    for theirs in None, knows_the_hosts_public_key, Keys(right.secret, zmq.curve_keypair()[0]):
        with closing(Connection(context, host.address, False, theirs)) as link:
            link.send(messages.Permits(session, [], [messages.Assignment(0, 0, 0, PERMIT)]))
            wait_until(lambda: link.read_events() or link.handshake_failed)
            assert not link.socket.poll(0)
    assert dropped(host) and metric(host.url, "loader_batches_total") == 0


@pytest.mark.parametrize(("hosts", "runs"), [("a", "b"), ("a", None), (None, "a")])
def test_a_run_with_the_wrong_keys_is_told_so(injector, hosts, runs):
    for name in "ab":
        make_keys(injector.folder / name)
    host = injector.host(*["--keys", hosts] * bool(hosts))
    run = injector.start(
        "--loaders.connect", host.address, "--loaders.wait_seconds", 3, *["--keys", runs] * bool(runs)
    )
    assert (
        f"the handshake with {host.address} fails; do both sides have the same --keys?" in run.finish().output
    )


def test_a_host_drops_and_counts_bad_messages_and_goes_on(injector, context):
    host = injector.host()
    client = dial(context, host.address)
    session = messages.decode(client.recv()).session
    good = permits(session, PERMIT)
    deep = permits(session, PERMIT._replace(values={"x": "here"})).replace(
        b"\xa4here", b"\x91" * 2000 + b"\0"
    )
    bad = [
        [b"\xc1"],
        [good[:-3]],
        [good, b"one frame too many"],
        [deep],
        [messages.encode(messages.Answers([]))],
        [messages.encode(messages.Learned(b"not a nest"))],
        [permits(session, PERMIT._replace(stream="other"))],
        [permits(session, PERMIT._replace(seed=-1))],
        [permits(session, *[PERMIT] * (messages.MAX_PERMITS + 1))],
        [permits(session, PERMIT._replace(ids=bytes(messages.MAX_HEADER_BYTES // 2)))],
        [bytes(messages.MAX_HEADER_BYTES + 1)],
    ]
    for frames in [*bad, [good]]:
        client.send_multipart(frames)
    assert next_answers(client)[0].outcome == "frame"
    assert dropped(host) == len(bad)


def test_damaged_permits_harm_neither_a_host_nor_its_loaders(injector, context):
    host, chance = injector.host(), random.Random(0)
    client = dial(context, host.address)
    session = messages.decode(client.recv()).session
    good = permits(session, PERMIT._replace(values={"x": "here"}))
    for depth in range(1005, 1025):  # around msgpack's own limit, where reading and writing might differ
        client.send(good.replace(b"\xa4here", b"\x91" * depth + b"\0"))
    for _ in range(500):
        damaged = bytearray(good)
        damaged[chance.randrange(len(good))] = chance.randrange(256)
        client.send(damaged)
    client.send(messages.encode(messages.Permits(session, [], [messages.Assignment(10**9, 0, 0, PERMIT)])))
    while next_answers(client)[-1].attempt != 10**9:
        pass
    assert dropped(host) > 100 and metric(host.url, "loader_restarts_total") == 0


def test_a_draining_host_answers_the_permits_that_it_has_taken(injector, context):
    host = injector.host()
    injector.arm("read-train")
    client = dial(context, host.address)
    client.send(permits(messages.decode(client.recv()).session, PERMIT, PERMIT))
    injector.held("read-train")
    host.kill(0, signal.SIGTERM)
    assert metric(host.url, "loader_batches_total") == 0
    injector.release("read-train")
    host.finish(check=True)
    answers = []
    while len(answers) < 2:  # they may travel together
        answers += next_answers(client)
    assert sorted(answer.attempt for answer in answers) == [0, 1]  # the second may be declined at once


def test_a_flood_of_permits_costs_a_host_few_descriptors(injector, context):
    host = injector.host()
    injector.arm("read-train")
    client = dial(context, host.address)
    flood = permits(messages.decode(client.recv()).session, *[PERMIT] * messages.MAX_PERMITS)
    for _ in range(70):
        client.send(flood)
    wait_until(lambda: dropped(host))
    assert psutil.Process(host.pids[0]).num_fds() < 200


def greet_by_hand(raw, kind):
    """ZeroMQ's handshake, since its library sends no message that has no end."""
    raw.sendall(b"\xff" + bytes(8) + b"\x7f\3\0" + b"NULL".ljust(52, b"\0"))
    raw.recv(64, socket.MSG_WAITALL)
    ready = b"\5READY\x0bSocket-Type\0\0\0\6" + kind
    raw.sendall(bytes([4, len(ready)]) + ready)


@contextmanager
def raw_connection(address):
    with socket.create_connection(split_address(address), timeout=DEADLINE_SECONDS) as raw:
        greet_by_hand(raw, b"DEALER")
        yield raw


def frame_start(size, more):
    return bytes([2 + more]) + size.to_bytes(8, "big")


def test_a_frame_far_over_the_limit_ends_its_connection(injector, context):
    host = injector.host()
    with raw_connection(host.address) as raw:
        raw.sendall(frame_start(1 << 40, more=False))
        with suppress(ConnectionError):
            while raw.recv(4096):
                pass
    assert_serves(context, host)


def test_a_message_without_end_is_cut_off_and_runs_go_on(injector, undisturbed):
    host = injector.host(env={"FAULT_BUFFERED_BYTES": 64 << 20})
    injector.arm("step-2-rank-0")
    run = injector.start("--loaders.connect", host.address, "--loaders.reissue_seconds", 1000)
    injector.catch_loader("step-2-rank-0")
    memory = lambda: psutil.Process(host.pids[0]).memory_info().rss  # noqa: E731
    before, frame = memory(), frame_start(1 << 20, more=True) + bytes(1 << 20)
    for _ in range(2):
        with raw_connection(host.address) as raw, pytest.raises(ConnectionError):
            for _ in range(4096):
                raw.sendall(frame)
        wait_until(lambda: memory() < before + (64 << 20))
    assert dropped(host) == 2
    injector.release("read-train")
    run.finish(check=True)
    assert same_weights(injector.out, undisturbed())


class FakeHost:
    """Builds the right batches, but first sends what `mischief(answer, frame)` gives for each."""

    def __init__(self, context, mischief=lambda *_: [], **hello):
        self._builder = Builder(DataSpec({"train": Stream(fragile.rows)}))
        self._hello, self._mischief = self._builder.hello._replace(session="s", **hello), mischief
        self._router = context.socket(zmq.ROUTER)
        self.address = f"tcp://127.0.0.1:{self._router.bind_to_random_port('tcp://127.0.0.1')}"
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def close(self):
        self._closed.set()
        self._thread.join()

    def _serve(self):
        while not self._closed.is_set():
            if self._router.poll(10):
                peer, header = self._router.recv_multipart()
                for frames in (
                    self._answers(messages.decode(header)) if header else [[messages.encode(self._hello)]]
                ):
                    self._router.send_multipart([peer, *frames])

    def _answers(self, message):
        for order in message.assignments:
            packed = self._builder.build(order.permit, None).packed
            packed.write(memory := nest.allocate(packed.size))
            answer = messages.Answer(order.attempt, "frame", packed.tree, packed.size)
            yield from self._mischief(answer, memory)
            yield [messages.encode(messages.Answers([answer])), memory]


def epoch(loaders):
    with BatchQueue(fragile.rows(), 20, loaders=loaders, timeout_seconds=DEADLINE_SECONDS) as queue:
        return [nest.dumps(batch) for batch in queue], queue._feed.dropped


def test_a_rank_drops_and_counts_bad_answers_and_gets_the_right_batches(context):
    def mischief(answer, memory):
        if answer.attempt == 1:
            header = messages.encode(messages.Answers([answer]))
            yield from ([b"\xc1"], [header], [header, memory[:-1]], [header, memory, memory], [permits("s")])
            yield [
                messages.encode(messages.Answers([answer._replace(size=messages.MAX_BATCH_BYTES + 1)])),
                memory,
            ]
        if answer.attempt == 2:
            yield [messages.encode(messages.Answers([answer._replace(tree=msgpack.packb([99]))])), memory]
        if answer.attempt == 3:
            yield [messages.encode(messages.Answers([answer._replace(outcome="slot")]))]

    wanted, _ = epoch(0)
    with closing(FakeHost(context, mischief)) as host:
        assert epoch([host.address]) == (wanted, 8)


def test_a_rank_connects_again_after_a_frame_over_the_limit(context, monkeypatch):
    monkeypatch.setattr(messages, "MAX_BATCH_BYTES", 1 << 16)
    wanted, _ = epoch(0)
    with closing(FakeHost(context, lambda answer, _: [[bytes(1 << 17)]] * (answer.attempt == 1))) as host:
        assert epoch([host.address])[0] == wanted


def test_another_protocol_version_is_refused_by_number(context):
    difference = f"the protocol version is 99 on the loader but {messages.PROTOCOL} in this run"
    with closing(FakeHost(context, protocol=99)) as host, pytest.raises(StokerError, match=difference):
        epoch([host.address])


def test_a_rank_hangs_up_on_a_host_whose_message_has_no_end(monkeypatch):
    monkeypatch.setattr(messages, "MAX_BATCH_BYTES", 1 << 20)
    monkeypatch.setattr(messages, "MAX_HEADER_BYTES", 1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        feed = open_feed(stack, DataSpec({}), Timeouts(), hosts=[address])
        feed.poll(0)
        with listener.accept()[0] as raw, pytest.raises(ConnectionError):
            greet_by_hand(raw, b"ROUTER")
            for _ in range(1000):
                raw.sendall(frame_start(1 << 18, more=True) + bytes(1 << 18))
                feed.poll(0.01)
        assert feed.dropped == 1
