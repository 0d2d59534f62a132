"""What a step computes, against plain loops and closed forms."""

import copy
import functools
from collections import Counter, namedtuple
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import support
import torch
import torch.nn.functional as F
import toy
from as_on_a_gpu import take_the_gpus_paths
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset

from onward import Callback, Data, Trainer, TrainingConf, TrainState, setup
from onward.errors import InputError, NonFiniteError, OnwardWarning

NAN, INF = float("nan"), float("inf")


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).double()
    return model, torch.randn(23, 5).double(), torch.randint(3, (23,))


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("clip", [None, 0.3])
def test_updates_equal_a_plain_loop(batches, clip, placement):
    model, x, y = problem()
    plain, steps = copy.deepcopy(model), []

    def build(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)

    def loss_fn(given, batch):
        assert given is model
        steps[-1] += batch[0].tolist()
        return F.cross_entropy(given(x[batch[0]]), y[batch[0]])

    class NewStep(Callback):
        def on_batch_start(self, run):
            steps.append([])

    optimizer, scheduler = build(model)
    conf = TrainingConf(
        max_steps=20, batch_size=4, grad_agg_freq=batches, grad_clip_max_norm=clip, device="cpu"
    )
    state, data = TrainState(model, optimizer, scheduler=scheduler), TensorDataset(torch.arange(23))
    Trainer(state, loss_fn, data, conf, callbacks=[NewStep()]).fit()

    optimizer, scheduler = build(plain)
    for indices in steps:
        optimizer.zero_grad()
        F.cross_entropy(plain(x[indices]), y[indices]).backward()
        if clip:
            nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
        scheduler.step()
    assert len(steps) == 20
    assert_same_weights(model, plain)


def test_lbfgs_equals_a_plain_loop_and_every_evaluation_has_the_same_noise():
    model, x, y = problem()
    plain, draws = copy.deepcopy(model), []

    def build(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def loss_fn(model, batch):
        draws.append(torch.rand(()).item())
        return F.cross_entropy(model(batch[0]), batch[1])

    conf = TrainingConf(max_steps=2, batch_size=12, grad_agg_freq=2, device="cpu")
    Trainer(TrainState(model, build(model)), loss_fn, TensorDataset(x, y), conf).fit()

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(plain(x), y)
        loss.backward()
        return loss

    optimizer = build(plain)
    for _ in range(2):
        optimizer.step(closure)
    assert_same_weights(model, plain)
    assert len(draws) > 8 and len(set(draws)) == 4


def test_two_optimizers_take_turns_and_count_as_one_step():
    model = nn.ModuleDict({"g": toy.Dial(), "d": toy.Dial()}).double()
    optimizers = {name: torch.optim.SGD(part.parameters(), lr=0.01) for name, part in model.items()}
    losses = {
        "d": lambda m, _: (m["d"].weight - m["g"].weight) ** 2,
        "g": lambda m, _: (m["g"].weight + m["d"].weight - 1) ** 2,
    }
    schedulers = {name: torch.optim.lr_scheduler.StepLR(o, 999) for name, o in optimizers.items()}
    state = TrainState(model, optimizers, scheduler=schedulers)
    result = Trainer(state, losses, torch.ones(4), TrainingConf(max_steps=100)).fit()

    g = d = 0.0
    for _ in range(100):
        g -= 0.01 * 2 * (g + d - 1)
        d -= 0.01 * 2 * (d - g)
    assert [model["g"].weight.item(), model["d"].weight.item()] == pytest.approx([g, d], abs=1e-12)
    assert [scheduler.last_epoch for scheduler in schedulers.values()] == [100, 100]
    assert result.step == state.record.iterations == 100
    assert {"train/g/loss", "train/d/loss"} <= result.metrics.keys()


def token_loss(model, batch):
    (tokens,) = batch
    kept = tokens != 0
    return {"loss": (model.weight * tokens * kept).sum() / kept.sum(), "weight": kept.sum()}


def test_batches_count_by_their_weight(placement):
    lines = TensorDataset(torch.tensor([[1.0] * 2 + [0.0] * 6, [3.0] * 8]))
    trainer = toy.dial(lines, token_loss, max_steps=1, batch_size=1, grad_agg_freq=2)
    trainer.fit()
    assert trainer.state.model.weight.item() == pytest.approx(-2.6)


@pytest.mark.parametrize("batches", [1, 2, 3])
def test_a_batch_without_weight_adds_nothing_even_if_its_loss_is_nan(batches, placement):
    lines = Data(TensorDataset(torch.tensor([[0.0], [2.0], [0.0]])), shuffle=False)
    trainer = toy.dial(lines, token_loss, max_epochs=1, batch_size=1, grad_agg_freq=batches)
    assert trainer.fit().metrics["train/loss"] == 0
    assert trainer.state.model.weight.item() == -2


def test_an_epochs_short_last_step_is_a_whole_update():
    trainer = toy.dial(torch.ones(10), max_epochs=1, batch_size=1, grad_agg_freq=4)
    assert trainer.fit().reason == "max_epochs"
    assert trainer.state.model.weight.item() == -3


def test_clipping_sees_the_unscaled_gradient(placement):
    trainer = toy.dial(
        torch.full((1,), 10.0), max_steps=1, amp=True, amp_init_scale=1024, grad_clip_max_norm=1
    )
    metrics = trainer.fit().metrics
    assert (metrics["train/grad_norm"], metrics["train/loss_scale"]) == (10, 1024)
    assert trainer.state.model.weight.item() == pytest.approx(-1)


@pytest.mark.parametrize("size", [1e4, INF])
def test_an_overflow_skips_the_update_and_the_scheduler(size, placement):
    data = torch.ones(10)
    data[2] = size
    model = toy.Dial()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    state = TrainState(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 99))
    conf = TrainingConf(max_steps=10, batch_size=1, amp=True, amp_init_scale=1024, device="cpu")
    result = Trainer(
        state, lambda m, x: (m.weight.half() * x.half()).sum(), Data(data, shuffle=False), conf
    ).fit()
    assert (model.weight.item(), state.scheduler.last_epoch, state.record.iterations) == (-9, 9, 9)
    assert (result.metrics["train/loss_scale"], result.metrics["train/skipped_steps"]) == (512, 1)


def test_large_weights_cost_float16_one_overflow_at_most():
    def loss_fn(model, x):
        return {"loss": (model.weight.half() * x.half()).sum(), "weight": 5000}

    settings = {"max_steps": 10, "batch_size": 1, "grad_agg_freq": 2, "amp_init_scale": 1024}
    metrics = toy.dial(torch.ones(4), loss_fn, amp=True, **settings).fit().metrics
    assert metrics["train/skipped_steps"] <= 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_covers_training_and_validation(dtype):
    seen = set()

    def loss_fn(model, batch):
        result = toy.regression_loss(model, batch)
        seen.add((model.training, result["outputs"][0].dtype))
        return result

    toy.job(loss_fn=loss_fn, amp=True, amp_dtype=dtype, max_steps=3).fit()
    assert seen == {(True, getattr(torch, dtype)), (False, getattr(torch, dtype))}


def test_a_compiled_model_trains_alike_and_keeps_its_keys():
    graphs = []
    compiled = toy.dial(torch.ones(4), max_steps=3)
    compiled.state.compile_model(backend=lambda graph, _: graphs.append(graph) or graph)
    compiled.fit()
    assert graphs and compiled.state.model.state_dict() == {"weight": -3}


def with_one(value):
    data = torch.ones(12)
    data[7] = value
    return Data(data, shuffle=False)


@pytest.mark.parametrize("amp", [False, True])
def test_a_nonfinite_loss_names_the_step_and_the_batch(amp):
    trainer = toy.dial(with_one(NAN), batch_size=2, grad_agg_freq=2, amp=amp)
    with pytest.raises(NonFiniteError, match=r"loss is not finite in step 2, .* indices 6, 7\."):
        trainer.fit()
    assert trainer.state.model.weight.item() == -1


@pytest.mark.parametrize("size", [1, 2**15])
def test_a_nonfinite_gradient_of_a_finite_loss_stops_the_run(size):
    model = nn.ParameterList([torch.zeros(size)])
    with pytest.raises(NonFiniteError, match="gradient is not finite in step 1"):
        toy.dial(torch.ones(1), lambda m, _: m[0].sqrt().sum(), model=model).fit()


def test_a_gpu_finds_the_first_bad_step_before_anything_is_saved(tmp_path, monkeypatch):
    take_the_gpus_paths(monkeypatch)
    trainer = toy.dial(
        with_one(NAN), batch_size=2, save_network_freq=3, options={"run_dir": tmp_path}
    )
    with pytest.raises(NonFiniteError, match=r"in step 4, .* indices 6, 7\."):
        trainer.fit()
    assert support.checkpoint_steps(tmp_path) == [3]


def test_skipping_counts_the_step_and_keeps_nan_out_of_running_statistics(placement):
    model = nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.BatchNorm1d(1))
    trainer = toy.dial(
        with_one(NAN),
        lambda m, x: m(x).mean(),
        model=model,
        batch_size=2,
        max_epochs=1,
        on_nonfinite="skip",
    )
    metrics = trainer.fit().metrics
    assert (metrics["train/skipped_steps"], metrics["train/loss"]) == (1, pytest.approx(-2))
    assert model[1].running_mean.isfinite().all() and model[1].num_batches_tracked == 5


def test_lbfgs_skips_a_step_that_fails_half_way():
    model = toy.Dial()
    state = TrainState(model, torch.optim.LBFGS(model.parameters()))
    conf = TrainingConf(max_steps=2, on_nonfinite="skip")
    result = Trainer(state, lambda m, _: (m.weight + 0.1).log(), torch.ones(1), conf).fit()
    assert (model.weight.item(), result.metrics["train/skipped_steps"]) == (0, 2)


@pytest.mark.parametrize("clip", [None, 100])
def test_sparse_and_complex_gradients(clip):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    model.phase = nn.Parameter(torch.zeros(1, dtype=torch.complex64))

    def loss_fn(model, index):
        return {"loss": model(index).mean() + model.phase.imag.sum(), "weight": 3}

    settings = {"max_steps": 1, "batch_size": 1, "grad_agg_freq": 2, "grad_clip_max_norm": clip}
    toy.dial(torch.tensor([0, 2]), loss_fn, model=model, **settings).fit()
    assert (model.weight.flatten().tolist(), model.phase.item()) == ([-0.5, 0, -0.5], -1j)


def test_nested_batches_and_graphs_reach_the_device():
    class Graph:
        device = None

        def to(self, device):
            self.device = device
            return self

    @dataclass(frozen=True)
    class Sample:
        graph: Graph

    Pair, seen = namedtuple("Pair", "x sample"), []

    def loss_fn(model, batch):
        seen.append(batch)
        return model(batch["pair"].x)

    def collate(examples):
        return {"pair": Pair(torch.ones(1), [Sample(Graph())]), "name": "text"}

    toy.dial(Data([0], collate_fn=collate), loss_fn, max_steps=1).fit()
    assert (seen[0]["pair"].sample[0].graph.device, seen[0]["name"]) == (
        torch.device("cpu"),
        "text",
    )


def test_validation_logging_and_saving_change_nothing(tmp_path):
    quiet = toy.job(rec_validation_freq=99, summary_freq=99)
    busy = toy.job(tmp_path, rec_validation_freq=1, summary_freq=1, save_network_freq=1)
    quiet.fit(), busy.fit()
    support.assert_same_tensors(busy.state.model.state_dict(), quiet.state.model.state_dict())


def test_the_log_holds_means_since_the_last_record(tmp_path, placement):
    def loss_fn(model, x):
        return {"loss": model(x) * 0, "x": x.mean()}

    data = Data(torch.arange(9.0), shuffle=False)
    options = {"run_dir": tmp_path}
    toy.dial(data, loss_fn, max_epochs=1, batch_size=2, summary_freq=3, options=options).fit()
    assert [(line["step"], line["train/x"]) for line in support.read_log(tmp_path)] == [
        (3, 2.5),
        (5, 7),
    ]


def test_validation_and_prediction_alone():
    def loss_fn(model, x):
        assert not model.training and not torch.is_grad_enabled()
        return {"loss": x.mean(), "outputs": 2 * x}

    trainer = toy.dial(torch.ones(1), loss_fn, batch_size=4)
    before, values = torch.get_rng_state(), torch.arange(11.0)
    assert trainer.validate(values) == {"validation/loss": 5}
    assert torch.cat(trainer.predict(values)).tolist() == (2 * values).tolist()
    assert trainer.predict(Data(values, batch_size=6), lambda model, x: len(x)) == [6, 5]
    assert trainer.state.model.training and torch.equal(torch.get_rng_state(), before)


def test_a_module_in_eval_mode_stays_so():
    trainer = toy.job(max_steps=6)
    trainer.state.model[2].eval()
    trainer.fit()
    assert [module.training for module in trainer.state.model] == [True, True, False, True]


def test_setup_makes_the_model_start_the_same():
    def weights(seed):
        setup(TrainingConf(seed=seed))
        return toy.net()[0].weight

    assert torch.equal(weights(1), weights(1)) and not torch.equal(weights(1), weights(2))


def test_without_a_run_dir_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.job().fit()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda m, x: m.weight * x, r"scalar.*shape \[4\].*mean\(\)"),
        (lambda m, x: (m(x), x), "returned tuple"),
        (lambda m, x: {"los": m(x)}, r"keys \['los'\]"),
        (lambda m, x: m(x).detach(), "doesn't depend on any trainable"),
        (lambda m, x: {"loss": m(x), "logits": x}, "'logits'.*outputs"),
        (lambda m, x: {"loss": m(x), "weight": -1}, "0 or more"),
        ({"g": lambda m, x: m(x)}, "same keys"),
    ],
)
def test_a_wrong_loss_is_explained(loss_fn, message):
    with pytest.raises(InputError, match=message):
        toy.dial(torch.ones(4), loss_fn).fit()


def test_combinations_that_cannot_work_are_refused_at_once():
    with pytest.raises(InputError, match="L-BFGS.*float16"):
        toy.job(optimizer=torch.optim.LBFGS, amp=True)
    with pytest.raises(InputError, match="LRSchedulerCallback"):
        toy.job(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    with pytest.raises(InputError, match="lazy modules"):
        toy.job(model=lambda: nn.LazyLinear(1))
    with pytest.raises(InputError, match="cuda:99"):
        toy.job(device="cuda:99")


def test_a_misspelt_hook_warns():
    class Misspelt(Callback):
        def on_step_ended(self, run):
            raise AssertionError

    with pytest.warns(OnwardWarning, match="on_step_ended.*'on_step_end'"):
        toy.job(callbacks=[Misspelt()])


@pytest.mark.parametrize("length", [{"max_steps": 2}, {"max_epochs": 2}])
def test_fitting_a_finished_state_again_does_nothing(length):
    trainer = toy.dial(torch.ones(1), **length)
    assert trainer.fit().reason == trainer.fit().reason == next(iter(length))
    assert trainer.state.model.weight == -2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["hook", "global hook", "patch", "class patch"])
def test_whatever_surrounds_the_optimizers_step_is_called(kind, monkeypatch):
    def noting(step):
        return functools.wraps(step)(lambda *args: calls.append(1) or step(*args))

    def surround(run):
        if kind == "hook":
            optimizer.register_step_pre_hook(lambda *_: calls.append(1))
        elif kind == "global hook":
            cleanup.enter_context(register_optimizer_step_post_hook(lambda *_: calls.append(1)))
        elif kind == "patch":
            optimizer.step = noting(optimizer.step)

    calls, trainer = (
        [],
        toy.dial(torch.ones(1), max_steps=5, options={"callbacks": [toy.At(2, surround)]}),
    )
    optimizer = trainer.state.optimizer
    if kind == "class patch":
        monkeypatch.setattr(torch.optim.SGD, "step", noting(torch.optim.SGD.step))
    trainer.state.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
    with ExitStack() as cleanup:
        trainer.fit()
    assert len(calls) == (5 if kind == "class patch" else 3) and trainer.state.model.weight == -5


def test_the_profiler_sees_the_optimizers_step():
    with torch.profiler.profile() as profile:
        toy.dial(torch.ones(1), max_steps=2).fit()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 2


def test_a_modules_own_train_method_is_called_after_validation():
    class Merging(toy.Dial):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging())
    toy.dial(torch.ones(1), model=model).validate(torch.ones(1))
    assert not model[0].merged


def test_outputs_keep_their_kind_of_mapping():
    from transformers.modeling_outputs import CausalLMOutput

    def outputs(model, x):
        return CausalLMOutput(logits=x), Counter(seen=2)

    ((result, counter),) = toy.dial(torch.ones(1)).predict(torch.ones(1), outputs)
    assert (type(result), result.logits, counter) == (CausalLMOutput, 1, Counter(seen=2))


def test_a_frozen_optimizer_sits_out_its_turn():
    model = nn.ModuleDict({"a": toy.Dial().requires_grad_(False), "b": toy.Dial()})
    optimizers = {name: torch.optim.SGD(part.parameters(), lr=1) for name, part in model.items()}
    losses = dict.fromkeys(model, lambda m, x: m["a"](x) + m["b"](x))
    Trainer(TrainState(model, optimizers), losses, torch.ones(1), TrainingConf(max_steps=2)).fit()
    assert [part.weight.item() for part in model.values()] == [0, -2]


def test_a_rate_that_is_a_tensor_is_logged_as_it_was_used():
    trainer = toy.dial(torch.ones(1), lr=torch.tensor(1.0), max_steps=1)
    trainer.state.scheduler = torch.optim.lr_scheduler.StepLR(trainer.state.optimizer, 1, 0.5)
    assert trainer.fit().metrics["train/lr"] == 1
