from types import SimpleNamespace

import pytest
import torch

from onward.errors import InputError
from onward.metrics import InferStats, MeanAbsoluteError, MeanMetric, Metric


def mean_of(*values, **options):
    metric = MeanMetric(**options)
    for value in values:
        metric(value)
    return metric.compute()["value"]


def test_the_mean_is_over_elements_in_double_precision():
    assert mean_of(torch.ones(2, 3)) == 1
    assert mean_of(torch.full((1000,), 100.0, dtype=torch.float16)) == 100
    assert mean_of(torch.tensor(2.0**24), 1, [1.0, 1.0]) == (2**24 + 3) / 4
    assert mean_of(0.1) == 0.1
    assert (mean_of(), mean_of(torch.ones(0), nan_value=-1)) == (0, -1)


def test_the_absolute_error_weighs_batches_by_size_and_never_broadcasts():
    metric = MeanAbsoluteError()
    metric.update(torch.arange(4.0).view(4, 1), torch.arange(4))
    metric.update(torch.tensor([-2.0]), torch.tensor([3.0]))
    assert metric.compute() == metric.compute() == {"value": 1.0}
    with pytest.raises(InputError, match=r"\[4, 2\].*\[2\]"):
        metric.update(torch.ones(4, 2), torch.ones(2))


class Largest(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", default=[], reduce="cat")

    def update(self, value):
        self.seen.append(value)

    def compute(self):
        self.seen.sort()
        return {"value": self.seen.pop()}


def test_reset_restores_a_mutable_default_and_compute_changes_nothing():
    metric = Largest()
    metric(2), metric(1)
    assert metric.compute() == {"value": 2} and metric.seen == [2, 1]
    metric.reset()
    assert metric.seen == []


def test_an_unknown_reduction_is_refused():
    with pytest.raises(InputError, match="'mean'"):
        Largest().add_state("x", 0, reduce="mean")


def test_a_later_output_replaces_the_earlier_one(monkeypatch):
    def output(name, prompt, completion):
        usage = SimpleNamespace(prompt_tokens=prompt, completion_tokens=completion)
        return SimpleNamespace(id=name, usage=usage)

    now = [100.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    stats = InferStats()
    for each in (output("a", 5, 1), output("b", 3, 4), output("a", 5, 6), SimpleNamespace(id="a")):
        now[0] += 0.5
        stats.update(each)
    now[0] += 60
    assert stats.compute() == {
        "num_prompt_tokens": 8,
        "num_generated_tokens": 10,
        "num_samples": 2,
        "runtime": 2,
        "samples/s": 1,
        "tokens/s": 5,
    }
    stats.reset()
    assert not any(stats.compute().values())


def test_the_events_of_the_openai_clients_chat_stream():
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    def chunk(name, **fields):
        about = {"created": 0, "model": "m", "object": "chat.completion.chunk"}
        return ChatCompletionChunk(id=name, **about, **fields)

    said = {"index": 0, "delta": {"role": "assistant", "content": "hi"}, "finish_reason": "stop"}
    stats = InferStats()
    for name, tokens in (("first", 5), ("second", 2)):
        usage = {"prompt_tokens": 3, "completion_tokens": tokens, "total_tokens": 3 + tokens}
        stream = ChatCompletionStreamState()
        for each in (chunk(name, choices=[said]), chunk(name, choices=[], usage=usage)):
            for event in stream.handle_chunk(each):
                stats.update(event)
    assert [*stats.compute().values()][:3] == [6, 7, 2]
