"""Going on from other libraries' checkpoints, against their own uninterrupted runs."""

import copy
from functools import partial

import elsewhere
import peft
import pytest
import pytorch_optimizer
import ranks
import support
import torch
import transformers
from elsewhere import SAVED_AT, STEPS, Lit, adamw, fit_lightning, fit_transformers, gpt2, net
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn, optim
from torch.distributed.fsdp import fully_shard

from onward import Data, Trainer, TrainingConf, TrainState, setup
from onward.errors import CheckpointError
from onward.weights import load_weights
from onward.weights.foreign import is_foreign, take_over

ALWAYS = ["the data position and the random generators", "the log"]


def go_on(state, path, loss_fn=elsewhere.squared_error, data=elsewhere.POINTS, **settings):
    assert is_foreign(path)
    before, taken = elsewhere.fingerprint(path), take_over(state, path)
    assert taken.step == state.step == state.record.iterations == SAVED_AT
    for _ in range(taken.step if state.scheduler else 0):
        state.optimizer.step()  # Without gradients it only tells the scheduler that it ran.
        state.scheduler.step()
    usual = {"device": "cpu", "max_steps": STEPS, "batch_size": elsewhere.BATCH}
    Trainer(state, loss_fn, Data(data, shuffle=False), TrainingConf(**usual | settings)).fit()
    assert elsewhere.fingerprint(path) == before
    return taken


go_on_with_text = partial(go_on, loss_fn=elsewhere.text_loss, data=elsewhere.TEXTS)


def assert_same(model, expected):
    support.assert_same_tensors(model.state_dict(), expected.state_dict())


def assert_refused(state, path, message):
    before, moments = copy.deepcopy((state.model, state.optimizer.state_dict()["state"]))
    with pytest.raises(CheckpointError, match=message):
        take_over(state, path)
    assert_same(state.model, before)
    assert state.step == state.record.iterations == 0
    torch.testing.assert_close(state.optimizer.state_dict()["state"], moments, rtol=0, atol=0)


def built(optimizer, model=None):
    model = net(1) if model is None else model
    return TrainState(model, optimizer(model))


def of_kind(kind, **settings):
    return lambda model: kind(model.parameters(), **{"lr": 0.01} | settings)


def in_groups(*groups):
    """Each group is the numbers of its layers, or those and its own rate."""

    def optimizer(model):
        def group(layers, lr=0.01):
            return {"params": [p for n in layers for p in model[n].parameters()], "lr": lr}

        return optim.AdamW([group(*g) if isinstance(g, tuple) else group(g) for g in groups])

    return optimizer


def by_dimensions(model):
    matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    return optim.AdamW([{"params": vectors}, {"params": matrices}], lr=0.01)


def with_names(model):
    return optim.AdamW([*model.named_parameters()][::-1], lr=0.01)


def frozen(layer, *, held):
    def optimizer(model):
        model[layer].requires_grad_(False)
        return optim.AdamW([p for p in model.parameters() if held or p.requires_grad], lr=0.01)

    return optimizer


KINDS = {
    "AdamW": adamw,
    "Adam": of_kind(optim.Adam, weight_decay=0.1, amsgrad=True),
    "SGD": of_kind(optim.SGD),
    "momentum": of_kind(optim.SGD, momentum=0.9),
    "RMSprop": of_kind(optim.RMSprop, momentum=0.5),
    "Adagrad": of_kind(optim.Adagrad),
    "Adafactor": of_kind(optim.Adafactor),
    "NAdam": of_kind(optim.NAdam),
    "counts its steps in its groups": of_kind(pytorch_optimizer.AdaBelief),
}
THEN_AND_NOW = {name: (kind, kind) for name, kind in KINDS.items()} | {
    "two groups to one": (by_dimensions, adamw),
    "one group to two": (adamw, by_dimensions),
    "reversed": (adamw, lambda model: optim.AdamW([*model.parameters()][::-1], lr=0.01)),
    "head first": (in_groups([6, 0, 2, 4]), in_groups([6, 0, 2, 4])),
    "groups swapped": (
        in_groups([0, 6], ([2], 0.02), ([4], 0.03)),
        in_groups(([4], 0.03), [0, 6], ([2], 0.02)),
    ),
    "named": (with_names, adamw),
    "frozen": (frozen(2, held=False), frozen(2, held=True)),
    "frozen but held": (frozen(4, held=True), frozen(4, held=False)),
}


@pytest.mark.parametrize("case", THEN_AND_NOW)
def test_it_ends_where_lightning_does(tmp_path, case):
    then, now = THEN_AND_NOW[case]
    module = Lit(then, criterion=nn.CrossEntropyLoss(torch.ones(5)), model=net())
    taken = go_on(state := built(now), fit_lightning(module, tmp_path))
    assert_same(state.model, module.model)
    assert taken.changes == []
    assert taken.left_behind == [
        *ALWAYS,
        "the state of Lightning's callbacks (ModelCheckpoint)",
        "what lies outside the model (criterion.weight)",
    ]


def test_tied_weights_accumulation_and_lightnings_average(tmp_path):
    def tied(seed):
        model = net(seed)
        model[4].weight = model[2].weight
        return model

    average = EMAWeightAveraging(decay=0.5)
    average.on_train_end = lambda *_: None  # It would put the average in the model.
    module = Lit(model=tied(0))
    path = fit_lightning(module, tmp_path, callbacks=[average], accumulate_grad_batches=2)
    taken = go_on(state := built(adamw, tied(1)), path, grad_agg_freq=2)
    torch.testing.assert_close(state.model.state_dict(), module.model.state_dict())
    assert "the average of the weights" in taken.left_behind


def test_the_rate_and_the_schedule_are_compared(tmp_path):
    def scheduled(model, lr=0.01, length=STEPS, **settings):
        optimizer = optim.AdamW(model.parameters(), lr=lr, **settings)
        return TrainState(
            model, optimizer, scheduler=optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
        )

    def configure(model):
        state = scheduled(model)
        return [state.optimizer], [{"scheduler": state.scheduler, "interval": "step"}]

    def said(taken):
        return taken.changes, [phrase for phrase in taken.left_behind if "schedule" in phrase]

    path = fit_lightning(module := Lit(configure, model=net()), tmp_path)
    taken = go_on(state := scheduled(net(1)), path)
    assert said(taken) == ([], [])
    assert_same(state.model, module.model)

    state = scheduled(net(1), lr=0.5, betas=(0.8, 0.9))
    changes = ["lr from 0.01 to 0.5", "betas from (0.9, 0.999) to (0.8, 0.9)"]
    assert said(take_over(state, path)) == (changes, [])
    assert (state.optimizer.param_groups[0]["lr"], state.scheduler.last_epoch) == (0.5, 0)
    schedule = "the schedule (the rate was at 0.00691, where this job's scheduler has 0.005)"
    assert said(take_over(scheduled(net(1), length=6), path)) == ([], [schedule])
    assert "has no scheduler" in said(take_over(built(adamw), path))[1][0]


def test_what_is_trained_and_its_precision_may_change(tmp_path):
    path = fit_lightning(Lit(frozen(0, held=False), model=net()), tmp_path)
    state = built(frozen(6, held=False), net(1).double())
    taken = go_on(state, path, lambda model, batch: model(batch[0].double()).sum())
    assert taken.changes == [
        "the weights from float32 to float64",
        "the state of the optimizer is new for 0.weight, 0.bias",
    ]
    assert taken.left_behind[-1] == "the optimizer's state for 6.bias, 6.weight"
    counts = [state.optimizer.state[state.model[layer].bias]["step"] for layer in (0, 2)]
    assert counts == [STEPS - SAVED_AT, STEPS]


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (frozen(2, held=False), adamw),
        (in_groups([0, 2], [4, 6]), adamw),
        (in_groups([0, 6], [2], [4]), in_groups([0, 6], [4], [2])),
        (adamw, in_groups([0, 4, 2, 6])),
        (in_groups([6, 4, 2, 0]), adamw),
    ],
)
def test_a_guess_between_parameters_is_refused(tmp_path, then, now):
    path = fit_lightning(Lit(then, model=net()), tmp_path)
    assert_refused(built(now), path, r"ambiguous: one may be [24]\.\w+ or [24]\.")


def test_saving_again_with_names_settles_it(tmp_path):
    def named(model):
        pairs = [*model.named_parameters()]
        return optim.AdamW([{"params": pairs[:4]}, {"params": pairs[4:]}], lr=0.01)

    module = Lit(in_groups([0, 2], [4, 6]), model=net())
    path = fit_lightning(module, tmp_path / "first")
    again = fit_lightning(Lit(named, model=net()), tmp_path / "again", resume=path, every=4)
    take_over(state := built(adamw), again)
    saved = torch.load(again)["optimizer_states"][0]["state"]
    torch.testing.assert_close(state.optimizer.state_dict()["state"], saved, rtol=0, atol=0)


def test_another_kind_of_optimizer_is_refused(tmp_path):
    kinds = [optim.AdamW, optim.SGD, optim.Adamax, optim.RAdam, optim.RMSprop]
    others = [of_kind(optim.Adam), of_kind(optim.AdamW, amsgrad=True), of_kind(optim.Adagrad)]
    for kind in kinds:
        path = fit_lightning(Lit(of_kind(kind), model=net()), tmp_path / kind.__name__)
        for other in (*others, *(of_kind(other) for other in kinds if other is not kind)):
            assert_refused(built(other), path, "of another kind")


def test_the_history_of_lbfgs_is_refused_by_name(tmp_path):
    kind = of_kind(optim.LBFGS, max_iter=2)
    assert_refused(built(kind), fit_lightning(Lit(kind, model=net()), tmp_path), "L-BFGS")


def test_weights_alone_are_for_init_from(tmp_path):
    path = fit_lightning(Lit(model=net()), tmp_path / "lightning", weights_only=True)
    assert_refused(built(adamw), path, "save_weights_only.*init_from")
    assert load_weights(net(), path).iterations == SAVED_AT
    gpt2().save_pretrained(tmp_path / "folder")
    assert_refused(built(adamw, gpt2(1)), tmp_path / "folder", "save_pretrained.*init_from")


def players(seed):
    return {"generator": net(seed), "critic": nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 1))}


def generator_loss(model, batch):
    return model.critic(model.generator(batch[0])).mean()


def critic_loss(model, batch):
    return (model.critic(batch[1]) - model.critic(model.generator(batch[0]).detach())).tanh().mean()


def gan_optimizers(model):
    return {"critic": optim.RMSprop(model.critic.parameters()), "generator": adamw(model.generator)}


class Gan(Lit):
    def __init__(self, generator_every=1):
        super().__init__(**players(0))
        self.automatic_optimization, self.generator_every = False, generator_every

    def configure_optimizers(self):
        return [*gan_optimizers(self).values()][::-1]

    def training_step(self, batch, index):
        turns = [*zip(self.optimizers(), (generator_loss, critic_loss), strict=True)]
        for optimizer, loss_fn in turns[index % self.generator_every > 0 :]:
            optimizer.zero_grad()
            self.manual_backward(loss_fn(self, batch))
            optimizer.step()


def test_a_step_is_one_round_of_several_optimizers(tmp_path):
    path = fit_lightning(module := Gan(), tmp_path / "even", every=6, max_steps=2 * STEPS)
    model = nn.ModuleDict(players(1))
    state = TrainState(model, dict(reversed(gan_optimizers(model).items())))
    go_on(state, path, {"generator": generator_loss, "critic": critic_loss})
    assert_same(model, module)

    path = fit_lightning(Gan(generator_every=3), tmp_path / "uneven", every=4)
    assert take_over(TrainState(model, gan_optimizers(model)), path).step == SAVED_AT
    taken = take_over(built(adamw), path)
    assert "the optimizer's state for critic.0.bias" in taken.left_behind[-1]
    path = fit_lightning(Gan(), tmp_path / "weights", every=6, weights_only=True)
    assert load_weights(net(), path).iterations == SAVED_AT


def like_the_trainer(model):
    """Its two groups, but the other way round and each backwards."""
    trained = [p for p in model.parameters() if p.requires_grad][::-1]
    vectors, matrices = [p for p in trained if p.dim() == 1], [p for p in trained if p.dim() > 1]
    groups = [{"params": vectors, "weight_decay": 0}, {"params": matrices, "weight_decay": 0.1}]
    return optim.AdamW(groups, lr=0.01)


def lora(seed):
    base = gpt2()
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(base, config)


@pytest.mark.parametrize("build", [gpt2, elsewhere.mixtral, lora])
def test_it_ends_where_transformers_does(tmp_path, build):
    path = fit_transformers(trained := build(0), tmp_path, lr_scheduler_type="linear")
    optimizer = like_the_trainer(model := build(1))
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
    taken = go_on_with_text(TrainState(model, optimizer, scheduler=scheduler), path)
    assert_same(model, trained)
    assert (taken.changes, taken.left_behind) == ([], ALWAYS)


@pytest.mark.parametrize(("then", "now"), [(True, True), (True, False), (False, True)])
def test_the_trainers_two_groups_become_one_fused_or_not(tmp_path, then, now):
    kind = "adamw_torch_fused" if then else "adamw_torch"
    path = fit_transformers(trained := gpt2(), tmp_path, optim=kind, weight_decay=0)
    state = built(of_kind(optim.AdamW, weight_decay=0, fused=now), gpt2(1))
    assert go_on_with_text(state, path).changes == []
    # The keys' bias has no true gradient, so Adam magnifies the two kernels' rounding there.
    tolerance = 0 if then == now else 1e-4
    torch.testing.assert_close(
        state.model.state_dict(), trained.state_dict(), rtol=0, atol=tolerance
    )
    taken = take_over(built(by_dimensions, gpt2(1)), tmp_path)
    assert (taken.step, taken.changes) == (STEPS, ["weight_decay from 0 to 0.01"])


def test_the_trainer_decays_a_vector_that_is_no_bias(tmp_path):
    def scaled(seed):
        model = gpt2(seed)
        model.transformer.h[0].gain = gain = nn.Parameter(torch.ones(8))
        model.transformer.h[0].ln_1.register_forward_hook(lambda _, __, output: output * gain)
        return model

    path = fit_transformers(trained := scaled(0), tmp_path, weight_decay=0)
    go_on_with_text(state := built(of_kind(optim.AdamW, weight_decay=0), scaled(1)), path)
    assert_same(state.model, trained)


def test_into_shards_and_into_replicas(tmp_path):
    path = fit_lightning(module := Lit(by_dimensions, model=net()), tmp_path / "adamw")
    factored = fit_lightning(Lit(KINDS["Adafactor"], model=net()), tmp_path / "adafactor")

    def main(rank):
        setup(TrainingConf(device="cpu"))
        sharded, whole = net(1), net(2)
        fully_shard(sharded[2]), fully_shard(sharded)
        with pytest.raises(CheckpointError, match="row_var .* can't be sharded"):
            take_over(built(KINDS["Adafactor"], sharded), factored)
        assert load_weights(sharded, factored).iterations == SAVED_AT
        for model in (sharded, whole):
            go_on(built(adamw, model), path, batch_size=2, grad_agg_freq=2)
        return {k: v.full_tensor() for k, v in sharded.state_dict().items()}, whole.state_dict()

    for found in ranks.results(2, main):
        for weights in found:
            torch.testing.assert_close(weights, module.model.state_dict())
