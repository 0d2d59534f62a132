"""An S3 server on loopback: moto, behind a layer of ours that records requests and fails them."""

import functools
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote
from xml.etree import ElementTree

KEY_ID, SECRET, TOKEN = "dummy-key-id-7731", "dummy-secret-9954", "dummy-token-2208"
_MOTO = """
import logging, os, sys, threading
from moto.server import create_backend_app
from werkzeug.serving import make_server
logging.getLogger("werkzeug").disabled = True
app, turn = create_backend_app("s3"), threading.Lock()
def in_turn(*request):
    with turn:  # moto doesn't make its conditional writes atomic.
        return [*app(*request)]
# With threads, so that a client that is stopped just after it has connected holds up nobody else.
server = make_server("127.0.0.1", 0, in_turn, threaded=True)
print(server.port, flush=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
os._exit(0)
"""
_names = itertools.count()


@functools.cache
def _moto():
    """It ends with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", _MOTO], **pipes)
    os.register_at_fork(after_in_child=process.stdin.close)
    return process, int(process.stdout.readline())


class Request(NamedTuple):
    method: str
    path: str
    headers: dict


class Store:
    """A new bucket with an endpoint of its own.

    `fault(request)` may wait, and returns None, an HTTP status, "drop" to hang up before the store
    sees the request, "lose" to hang up after it has, or "unconditional".
    """

    def __init__(self):
        self.bucket, self.requests, self.fault = f"bucket-{next(_names)}", [], lambda request: None
        self.bytes_read = self.bytes_written = 0
        self._port = _moto()[1]
        self._call("PUT", "")
        self._server = _Server(("127.0.0.1", 0), functools.partial(_Handler, self))
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.server_port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def url(self, path="run"):
        return f"s3://{self.bucket}/{path}"

    def keys(self, prefix=""):
        """With their sizes."""
        found, after = {}, ""
        while True:
            query = f"?list-type=2&prefix={quote(prefix)}&start-after={quote(after)}"
            listing = ElementTree.fromstring(self._call("GET", query)).findall("{*}Contents")
            found |= {it.findtext("{*}Key"): int(it.findtext("{*}Size")) for it in listing}
            if len(listing) < 1000:
                return found
            after = max(found)

    def get(self, key):
        return self._call("GET", f"/{quote(key)}")

    def put(self, key, content):
        self._call("PUT", f"/{quote(key)}", content)

    def delete(self, key):
        self._call("DELETE", f"/{quote(key)}")

    def put_folder(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def head(self, run="run"):
        return json.loads(self.get(f"{run}/onward.json"))

    def index(self, run="run"):
        """The keys of each file, read as the manual describes it, without Onward."""
        if not self.keys(f"{run}/onward.json") or not (key := self.head(run)["index"]):
            return {}
        entries = json.loads(self.get(f"{run}/{key}")).items()
        return {name: [f"{run}/{piece[0]}" for piece in pieces] for name, (pieces, _) in entries}

    def steps(self, run="run"):
        names = [name.split("/") for name in self.index(run) if name.endswith("/manifest.json")]
        return sorted(int(parts[1][5:]) for parts in names if parts[1].startswith("step-"))

    def copy_to(self, folder, run="run"):
        for name, keys in self.index(run).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(b"".join(map(self.get, keys)))
        return folder

    def leftovers(self, run="run"):
        needed = {key for keys in self.index(run).values() for key in keys}
        needed |= {f"{run}/onward.json", f"{run}/{self.head(run)['index']}"}
        return self.keys(f"{run}/").keys() - needed

    def _call(self, method, rest, body=None):
        headers = {"Content-Type": "application/octet-stream", "Authorization": "AWS dummy:dummy"}
        status, _, content = self.forward(method, f"/{self.bucket}{rest}", headers, body)
        assert status < 300, content
        return content

    def forward(self, method, path, headers, body):
        connection = HTTPConnection("127.0.0.1", self._port)
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.getheaders(), reply.read()
        finally:
            connection.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def handle_error(self, *_):
        """Clients get killed here."""


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, store, *arguments):
        self.store = store
        super().__init__(*arguments)

    def log_message(self, *_):
        pass

    def serve(self):
        size, headers = int(self.headers.get("Content-Length", 0)), dict(self.headers)
        if len(body := self.rfile.read(size)) < size:
            return
        request = Request(self.command, unquote(self.path), headers)
        self.store.requests.append(request)
        fault = self.store.fault(request)
        if fault == "unconditional":
            headers = {k: v for k, v in headers.items() if not k.lower().startswith("if-")}
        if isinstance(fault, int):  # As S3 does, it quotes the request.
            code = "InvalidAccessKeyId" if fault == 403 else "InternalError"
            content = f"<Error><Code>{code}</Code><Message>{headers}</Message></Error>".encode()
            reply = fault, [("Content-Length", len(content))], content
        elif fault != "drop":
            headers.setdefault("content-type", "application/octet-stream")
            reply = self.store.forward(self.command, self.path, headers, body)
            self.store.bytes_written += size
            self.store.bytes_read += len(reply[2])
        if fault in ("drop", "lose"):
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.send_response_only(reply[0])
        for header in reply[1]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply[2])

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = serve


def slow(seconds):
    return lambda request: time.sleep(seconds)
