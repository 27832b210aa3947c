"""Each test fails when Python or Linux changes a private part that loaders use."""

import multiprocessing
import os
import socket
import subprocess
import sys
import threading

import pytest

from loader_workers.compat import cpython, linux
from tests.harness import ROOT


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_bare_fork_becomes_a_child_whose_queue_is_sent_before_it_exits():
    queue = multiprocessing.get_context("fork").Queue()

    def work():
        queue.put(multiprocessing.current_process().name)
        cpython.finish_as_multiprocessing_child()
        os._exit(0)

    if not (child := os.fork()):
        try:
            cpython.run_as_multiprocessing_child("worker", work)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert queue.get(timeout=60) == "worker"


def test_a_callback_can_release_a_thread_that_python_would_wait_for_at_exit():
    code = (
        "import threading; from loader_workers.compat.cpython import before_threads_are_joined;"
        "done = threading.Event(); threading.Thread(target=done.wait).start();"
        "before_threads_are_joined(done.set)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=120).returncode == 0


def test_a_deep_copy_shares_only_what_it_is_told_to():
    lock, kept, copied = threading.Lock(), [1], [2]
    copy = cpython.deepcopy_sharing([lock, kept, copied], [type(lock)], [kept])
    assert copy[0] is lock and copy[1] is kept and copy[2] == copied and copy[2] is not copied
    with pytest.raises(TypeError):
        cpython.deepcopy_sharing([lock], [], [])


def test_a_socket_counts_the_bytes_that_it_has_received():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as one,
        server.accept()[0] as other,
    ):
        other.sendall(bytes(1000))
        one.recv(1000, socket.MSG_WAITALL)
        if len(one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)) < 136:
            pytest.skip("this kernel does not count them")
        assert linux.bytes_received(one.fileno()) == 1000
