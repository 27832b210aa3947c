"""A rank's end of its data connections to one host. Their threads write each batch straight into its slot."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

import numpy as np

from loader_workers.protocol import messages
from loader_workers.protocol.nest import Malformed
from loader_workers.transfer.channel import OPEN_SECONDS, Channel, shut_down


class Receivers:
    def __init__(
        self, host: str, tickets: messages.Tickets, wake: Callable[[], object], encrypts: bool
    ) -> None:
        """`wake` is called, from another thread, whenever there is an answer or a failure.

        The rank's own options decide `encrypts`, so that no message can turn encryption off.
        """
        self.port, self.started = tickets.port, monotonic()
        self.slots: dict[int, np.ndarray] = {}
        """Where each attempt's batch goes. Add the slot before the permit is sent."""
        self.answers: deque[messages.Answer] = deque()
        """The answers whose batches have arrived in their slots."""
        self.is_open = False
        self.open_error = self.error = ""
        """Why a connection could not be opened, and why one that was open has ended."""
        self._wake, self._closed = wake, False
        self._lock = threading.RLock()
        self._open: dict[socket.socket, threading.Thread] = {}
        for ticket, key in zip(tickets.tickets, tickets.keys, strict=True):
            arguments = host, ticket, key if encrypts else None
            threading.Thread(target=self._run, args=arguments, name="stoker-receiver", daemon=True).start()

    def close(self) -> None:
        """When this returns, nothing more is written to any slot."""
        with self._lock:
            self._closed, threads = True, list(self._open.values())
            for connection in self._open:
                shut_down(connection)
        for thread in threads:
            # The garbage collector may close a feed in any thread.
            if thread is not threading.current_thread():
                thread.join()
        self.slots.clear()

    def _run(self, host: str, ticket: bytes, key: bytes | None) -> None:
        is_open = False
        try:
            with socket.create_connection((host, self.port), OPEN_SECONDS) as connection:
                channel = Channel(connection, "rank", key)
                connection.sendall(ticket)
                channel.expect(ticket)
                channel.send(ticket)
                connection.settimeout(None)
                is_open = True
                self._receive_all(channel)
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or repr(error)
            if is_open:
                self.error = cause
            else:
                self.open_error = cause
            if not self._closed:
                self._wake()

    def _receive_all(self, channel: Channel) -> None:
        with self._lock:
            self._open[channel.socket] = threading.current_thread()
        self.is_open = True
        try:
            while not self._closed:
                self.answers.append(self._receive(channel))
                self._wake()
        finally:
            with self._lock:
                del self._open[channel.socket]

    def _receive(self, channel: Channel) -> messages.Answer:
        message = messages.decode(channel.receive_header())
        if not isinstance(message, messages.Answers) or len(message.answers) != 1:
            raise Malformed("not one answer")
        (answer,) = message.answers
        slot = self.slots.pop(answer.attempt, None)
        if slot is None or answer.outcome != "slot" or answer.size > len(slot):
            raise Malformed("an answer that fits no slot")
        channel.receive_into(slot[: answer.size])
        return answer
