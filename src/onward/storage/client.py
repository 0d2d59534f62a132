"""The process in which obstore runs: `python client.py SOCKET URL`.

obstore hangs in a process that was forked after its first use. So it is kept out of the job, whose
data workers are forks and may want it for themselves. This file imports nothing of Onward's.
"""

import os
import re
import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import obstore
from obstore.store import from_url


@cache
def _store(url: str, timeout: int) -> Any:
    # HTTP is only used for an endpoint that the user has given as http://.
    options: Any = {"allow_http": True, "timeout": f"{timeout}s"}
    return from_url(url, client_options=options, retry_config={"max_retries": 0})


def _described(meta: Any) -> tuple[str, int, float]:
    return meta["path"], meta["size"], meta["last_modified"].timestamp()


def _version(meta: Any) -> dict[str, str]:
    return {key: meta[key] for key in ("e_tag", "version") if meta[key] is not None}


def _perform(store: Any, content: bytes, verb: str, key: Any, **options: Any) -> tuple[Any, Any]:
    """The answer, and the bytes that go with it."""
    match verb:
        case "get":
            found = obstore.get(store, key)
            about = _described(found.meta), _version(found.meta)
            fits = found.meta["size"] <= options["max_bytes"]
            return about, found.bytes() if fits else b""
        case "get_range":
            return None, obstore.get_range(store, key, **options)
        case "head":
            return _described(obstore.head(store, key)), b""
        case "put":
            return _version(obstore.put(store, key, content, use_multipart=False, **options)), b""
        case "put_file":
            obstore.put(store, key, Path(options["path"]), chunk_size=2**25, max_concurrency=4)
        case "delete":
            obstore.delete(store, key)
        case "list":
            listed = obstore.list(store, key or None, chunk_size=1000)
            return [_described(meta) for chunk in listed for meta in chunk], b""
        case "children":
            level = obstore.list_with_delimiter(store, key or None)
            return ([*level["common_prefixes"]], [*map(_described, level["objects"])]), b""
    return None, b""


def _classified(error: Exception) -> tuple[str, int, str]:
    """Its kind, HTTP status and error code. The text stays here: a store that refuses a request
    may quote its credentials."""
    text = str(error)
    status = re.search(r"(?:status code: |with status )(\d{3})", text)
    code = re.search(r"<Code>([A-Z][a-z][A-Za-z]{0,40})</Code>", text)
    kind = type(error).__name__
    if re.search(r"kind: Timeout|TimedOut", text):
        kind = "Timeout"
    if re.search(r"/latest/api/token|computeMetadata|/metadata/identity", text):
        kind = "NoCredentials"  # The provider's last resort is to ask the machine's host.
    elif "BareRedirect" in text:
        kind = "WrongRegion"
    return kind, int(status[1]) if status else 0, code[1] if code else ""


def _answer(url: str, descriptor: int) -> None:
    with suppress(OSError, EOFError), Connection(descriptor) as line:
        (timeout, verb, key, options), content = line.recv(), line.recv_bytes()
        failure, answer, store = None, None, None
        try:
            store = _store(url, timeout)
            answer, content = _perform(store, content, verb, key, **options)
        except Exception as error:
            failure = ("BadSettings", 0, "") if store is None else _classified(error)
        line.send((failure, answer))
        line.send_bytes(b"" if failure else memoryview(content))


def _serve(requests: socket.socket, url: str) -> None:
    """Each request comes as a socket of its own. When the job is gone, so is this process."""
    # A scheduler signals every process of a job, which then still has a checkpoint to upload.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        threading.Thread(target=_answer, args=(url, *descriptors)).start()
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
