"""Starting the process of client.py, and sending it requests."""

import os
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import needs_extra


class Failure(NamedTuple):
    kind: str
    status: int = 0
    code: str = ""
    """The store's own word, such as "NoSuchBucket"."""

    def __str__(self) -> str:
        if self.status:
            return f"HTTP {self.status} {self.code}".strip()
        return "no answer in time" if self.kind == "Timeout" else "the connection failed"


class Reply(NamedTuple):
    failure: Failure | None
    answer: Any = None
    content: bytes = b""


class Client:
    """Any number of threads may ask at once."""

    def __init__(self, bucket_url: str) -> None:
        with needs_extra("storage"):
            import obstore  # noqa: F401  (only its use makes a fork unsafe)
        self._url, self._lock = bucket_url, threading.Lock()
        self._process: _Process | None = None

    def ask(self, timeout: int, verb: str, key: Any, content: bytes, **options: Any) -> Reply:
        try:
            with self._open_line() as line:
                line.send((timeout, verb, key, options))
                line.send_bytes(content)
                failure, answer = line.recv()
                return Reply(failure and Failure(*failure), answer, line.recv_bytes())
        except (ConnectionError, EOFError):  # It was killed, and the next request starts another.
            return Reply(Failure("Died"))

    def close(self) -> None:
        """Requests that are under way fail at once."""
        with self._lock:
            if self._process is not None:
                self._process.end()

    def _open_line(self) -> Connection:
        with self._lock:
            if self._process is None or not self._process.is_alive():
                self._process = _Process(self._url)
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._process.requests, [b"."], [theirs.fileno()])
        ours.setblocking(True)  # whatever the script's default timeout
        return Connection(ours.detach())


class _Process:
    def __init__(self, url: str) -> None:
        self.requests, theirs = socket.socketpair()
        script, self._parent = Path(__file__).with_name("client.py"), os.getpid()
        with theirs:
            theirs.setblocking(True)
            self._child = subprocess.Popen(
                [sys.executable, "-P", script, str(theirs.fileno()), url],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.end = weakref.finalize(self, _end, self._child, self.requests, self._parent)

    def is_alive(self) -> bool:
        return self._parent == os.getpid() and self._child.poll() is None


def _end(child: "subprocess.Popen[bytes]", requests: socket.socket, parent: int) -> None:
    requests.close()
    if os.getpid() == parent:
        child.kill()
        child.wait()
