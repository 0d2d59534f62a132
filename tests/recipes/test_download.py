"""Downloads, from a server of the test's own on loopback."""

import hashlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pooch
import pytest

from onward.errors import InputError, WriteError
from onward.recipes.download import fetch

CONTENT = bytes(range(256)) * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/hang-up":
            return
        body = b"<html>Log in to the Wi-Fi</html>" if self.path == "/portal" else CONTENT
        self.send_response({"/gone": 404, "/moved": 302}.get(self.path, 200))
        if self.path == "/moved":
            self.send_header("Location", "/file")
            body = b""
        if self.path != "/no-length":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if self.path in ("/cut", "/gone") else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


@pytest.fixture
def server(cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("route", "bar"), [("/file", "256k/256k"), ("/moved", "256k/256k"), ("/no-length", "B/s")]
)
def test_a_file_is_downloaded_once(server, cache, capsys, monkeypatch, route, bar):
    # Pooch's logger keeps the stderr that it found on import, which is not the captured one.
    monkeypatch.setattr(pooch.get_logger().handlers[0], "stream", sys.stderr)
    path = fetch(server.url + route, SHA256, "data.bin")
    assert path == cache / "data.bin"
    assert path.read_bytes() == CONTENT
    printed = capsys.readouterr()
    assert bar in printed.err and str(path) in printed.err and not printed.out
    server.requests.clear()
    assert fetch(server.url + route, SHA256, "data.bin") == path
    assert not server.requests


def test_a_damaged_copy_is_replaced(server):
    fetch(server.url + "/file", SHA256, "data.bin").write_bytes(CONTENT[:-1])
    assert fetch(server.url + "/file", SHA256, "data.bin").read_bytes() == CONTENT


def test_callers_at_once_share_one_download(server):
    together = threading.Barrier(4)

    def call(_):
        together.wait()
        return fetch(server.url + "/file", SHA256, "data.bin").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(call, range(4))] == [CONTENT] * 4
    assert server.requests == ["/file"]


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("/portal", "wrong checksum"),
        ("/gone", "answered 404"),
        ("/cut", "broke off"),
        ("/hang-up", "can't be reached"),
    ],
)
def test_a_failure_says_what_to_get_and_leaves_nothing(server, cache, route, cause):
    with pytest.raises(InputError, match=cause) as caught:
        fetch(server.url + route, SHA256, "data.bin", option="data.list")
    for part in (server.url + route, SHA256, "data.list=path/to/data.bin"):
        assert part in str(caught.value)
    assert not [path for path in cache.iterdir() if path.suffix != ".lock"]


def test_a_cache_that_cannot_be_written(server, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "file"))
    with pytest.raises(WriteError, match="ONWARD_CACHE"):
        fetch(server.url + "/file", SHA256, "data.bin")
