"""InferStats with what the real openai client makes of a server's answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import chain, zip_longest

import openai
import pytest

from onward.metrics import InferStats


def usage(asked, written):
    return {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written}


def chat_events(request, name):
    """The prompt has a token for each character, and the answer has `max_tokens` of them."""
    asked = len(request.get("prompt") or request["messages"][0]["content"])
    count, options = request["max_tokens"], request.get("stream_options", {})
    head = {"id": name, "created": 0, "model": "m", "object": "chat.completion.chunk"}
    if not request.get("stream"):
        yield head | {"object": "chat.completion", "choices": [], "usage": usage(asked, count)}
        return
    yield head | {"id": "", "choices": []}
    for written in range(1, count + 1):
        so_far = usage(asked, written) if options.get("continuous_usage_stats") else None
        yield head | {"choices": [{"index": 0, "delta": {"content": "a"}}], "usage": so_far}
    if options.get("include_usage"):
        yield head | {"choices": [], "usage": usage(asked, count)}


def response_events(request, name):
    asked, count = len(request["input"]), request["max_output_tokens"]
    begun = {"id": name, "object": "response", "model": "m", "output": [], "usage": None}
    done = begun | {"usage": {"input_tokens": asked, "output_tokens": count}}
    if not request.get("stream"):
        yield done
        return
    yield {"type": "response.created", "response": begun}
    yield from [{"type": "response.output_text.delta", "item_id": "i", "delta": "a"}] * count
    yield {"type": "response.completed", "response": done}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.served += 1
        make = response_events if self.path.endswith("responses") else chat_events
        events = [*map(json.dumps, make(request, f"id-{self.server.served}"))]
        streamed = request.get("stream")
        body = "".join(f"data: {e}\n\n" for e in [*events, "[DONE]"]) if streamed else events[0]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def client():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.served = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.server_port}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
        ) as client:
            yield client
        server.shutdown()


def chat(client, prompt, count, **options):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="m", messages=messages, max_tokens=count, **options)


def counts(outputs):
    stats = InferStats()
    for output in outputs:
        stats.update(output)
    figures = stats.compute()
    assert figures["tokens/s"] == pytest.approx(
        figures["num_generated_tokens"] / figures["runtime"]
    )
    return [figures[f"num_{key}"] for key in ("prompt_tokens", "generated_tokens", "samples")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of completions.create
def test_whole_responses(client):
    outputs = [
        chat(client, "abc", 5),
        client.completions.create(model="m", prompt="abcd", max_tokens=6),
        client.responses.create(model="m", input="ab", max_output_tokens=7),
    ]
    assert [type(x).__name__ for x in outputs] == ["ChatCompletion", "Completion", "Response"]
    assert counts(outputs) == counts(outputs * 2) == [9, 18, 3]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"include_usage": True}, [7, 11, 2]),
        ({"include_usage": True, "continuous_usage_stats": True}, [7, 11, 2]),
        ({}, [0, 0, 2]),
    ],
)
def test_interleaved_streams(client, options, expected):
    streams = [
        list(chat(client, prompt, count, stream=True, stream_options=options))
        for prompt, count in (("abc", 5), ("abcd", 6))
    ]
    assert isinstance(streams[0][0], openai.types.chat.ChatCompletionChunk)
    assert counts(filter(None, chain(*zip_longest(*streams)))) == expected


def test_the_events_of_a_streamed_response(client):
    events = client.responses.create(model="m", input="ab", max_output_tokens=7, stream=True)
    assert counts(events) == [2, 7, 1]
