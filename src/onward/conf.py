"""The configs: keyword-only dataclasses, checked when built."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import InitVar, dataclass, field, fields, replace
from numbers import Real
from typing import Any, Self

from onward.checks import by_whole_numbers, whole_number
from onward.errors import InputError, suggest

Cadence = int | str
"""A number of steps, or the word "epoch"."""

# As a Hydra default this is an interpolation; as a Python default, __post_init__ resolves it.
_FOLLOW = "${.rec_results_freq}"
_REQUIRED = "???"  # Hydra's mark for a value that must be given
_FOLLOWERS = (
    "rec_validation_freq",
    "rec_inference_freq",
    "rec_monitor_freq",
    "rec_constraint_freq",
)


class _Checked:
    """The checks that the configs share."""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        known = [entry.name for entry in fields(cls)]  # type: ignore[arg-type]
        for key in given:
            if key not in known and not key.startswith("_"):
                hint = variational_hint(f"training.{key}") if issubclass(cls, TrainingConf) else ""
                hint = hint or suggest(key, known)
                raise InputError(f"{cls.__name__} has no key {key!r}. {hint}")
        return super().__new__(cls)

    def _refuse(self, key: str, wanted: str) -> InputError:
        return InputError(f"{key} must be {wanted}, not {getattr(self, key)!r}.")

    def _check_whole(self, key: str, least: int, otherwise: str = "") -> None:
        object.__setattr__(self, key, whole_number(getattr(self, key), key, least, hint=otherwise))

    def _check_cadence(self, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) != "epoch":
                self._check_whole(key, 1, ' (steps) or the word "epoch"')

    def _check_positive(self, key: str, *, or_zero: bool = False) -> None:
        value = getattr(self, key)
        real = isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
        if not real or float(value) < 0 or (value == 0 and not or_zero):
            raise self._refuse(key, "a number of at least 0" if or_zero else "a number above 0")
        object.__setattr__(self, key, float(value))

    def _check_choice(self, key: str, choices: Collection[str]) -> None:
        if getattr(self, key) not in choices:
            raise self._refuse(key, " or ".join(f'"{choice}"' for choice in choices))

    def _check_type(self, kind: Any, wanted: str, *keys: str) -> None:
        for key in keys:
            if not isinstance(getattr(self, key), kind):
                raise self._refuse(key, wanted)


@dataclass(kw_only=True)
class NTKConf(_Checked):
    """Weighting of physics constraints by the traces of their neural tangent kernels."""

    use_ntk: bool = False
    """Whether to weight the constraints in this way."""
    run_freq: int | str = 1000
    """The cadence at which the weights are renewed."""
    save_name: str | None = None
    """A name for a file with the history of the weights."""

    def __post_init__(self) -> None:
        self._check_type(bool, "true or false", "use_ntk")
        self._check_cadence("run_freq")
        self._check_type(str | None, "a file name", "save_name")


@dataclass(kw_only=True)
class TrainingConf(_Checked):
    """How long a run is, what a step covers, and when things are due.

    Pass every key by name. An unknown key or a bad value raises an `InputError`.

    A cadence is a number of steps, or the word "epoch". Something is due after every step that is
    a multiple of its cadence, and after the last step.
    """

    max_steps: int = 10000
    """The length of the whole run, over all restarts. Raise it to continue a finished run."""
    max_epochs: int | None = None
    """The length in epochs. When it is given, it decides in place of `max_steps`."""
    batch_size: int = 32
    """The most examples that one forward pass sees."""
    grad_agg_freq: int = 1
    """The number of batches in a step, over all ranks."""
    grad_agg_schedule: dict[Any, Any] = field(default_factory=dict)
    """Later values of `grad_agg_freq`. With `{1000: 8}`, a step has 8 batches once 1,000 steps are
    done."""

    rec_results_freq: int | str = 1000
    """The default of the other four `rec_` cadences, which follow it until they are set."""
    rec_validation_freq: int | str = _FOLLOW
    """The cadence of validation."""
    rec_inference_freq: int | str = _FOLLOW
    """The cadence at which recorders write predictions."""
    rec_monitor_freq: int | str = _FOLLOW
    """The cadence at which monitors are recorded."""
    rec_constraint_freq: int | str = _FOLLOW
    """The cadence at which a training batch is written with its targets and predictions."""
    print_stats_freq: int | str = 100
    """The cadence at which training's figures go to the console."""
    summary_freq: int | str = 1000
    """The cadence at which training's figures go to the log, as means since the last time."""

    save_network_freq: int | str = 1000
    """The cadence of checkpoints."""
    save_every_minutes: float | None = None
    """Also save when this long has passed since the last save."""
    save_in_background: bool = True
    """Let training wait only for a copy of the state in memory, and not for the disk."""
    keep_checkpoints: int = 3
    """How many of the newest checkpoints to keep. The best is kept as well."""
    keep_every: int | None = None
    """Also save at each multiple of this many steps, and never prune those checkpoints."""
    save_frozen_once: bool = False
    """Store the parameters that don't train once for the run, and not in each checkpoint."""
    best_metric: str | None = None
    """A logged key. Each step with a new best value of it is saved. By default it is the stop
    criterion's metric."""
    best_mode: str = "min"
    """Whether the best value of `best_metric` is its "min" or its "max"."""
    time_limit_minutes: float | None = None
    """After this long, save and exit with code 143. It counts anew at each start."""
    hang_timeout_minutes: float | None = None
    """With no progress for this long, write every rank's stacks and exit with code 124."""
    collective_timeout_minutes: float | None = None
    """How long a rank waits for the others. None keeps the default process group's timeout."""

    amp: bool = False
    """Run the loss function under autocast, on a CPU too."""
    amp_dtype: str = "float16"
    """The precision for `amp`: "float16", which brings loss scaling, or "bfloat16"."""
    amp_init_scale: float = 65536.0
    """The first loss scale under float16."""
    ntk: NTKConf = field(default_factory=NTKConf)
    """How the constraints of a physics problem are weighted."""
    grad_clip_max_norm: float | None = None
    """Clip the step's gradient to this norm, as torch's `clip_grad_norm_` does."""
    monitor_grad_clip: bool = True
    """When clipping, log the norm before it as `train/grad_norm`."""

    seed: int = 0
    """Seeds the initial weights (through `setup`), the shuffle, and every batch, pass and hook."""
    num_workers: int = 0
    """The number of processes that load data. No result depends on it."""
    device: str = "auto"
    """A name such as "cuda:1", or "auto" for a GPU if there is one and the CPU otherwise."""
    deterministic: bool = False
    """On a GPU, use only kernels that repeat bit for bit, in the whole process."""
    rank_invariant: bool = False
    """Compute the same bits on any number of ranks up to `grad_agg_freq`."""
    on_nonfinite: str = "stop"
    """What a NaN or infinite loss or gradient does: "stop" raises a `NonFiniteError`, and "skip"
    leaves the update out."""
    skip_steps: list[int] = field(default_factory=list)
    """Steps that use up their examples and make no update."""

    # The cadences that follow rec_results_freq. As an InitVar it is no config key, and yet
    # dataclasses.replace() hands it on.
    _following: InitVar[dict[str, Any] | None] = None

    def __post_init__(self, _following: dict[str, Any] | None) -> None:
        self._check_cadence("rec_results_freq")
        before = _following or {}
        self._follow([k for k in _FOLLOWERS if getattr(self, k) in (_FOLLOW, None, before.get(k))])
        self._check_cadence(*_FOLLOWERS, "print_stats_freq", "summary_freq", "save_network_freq")
        for key in ("max_steps", "batch_size", "grad_agg_freq", "keep_checkpoints"):
            self._check_whole(key, 1)
        self._check_whole("seed", 0)
        self._check_whole("num_workers", 0)
        for key in ("max_epochs", "keep_every"):
            if getattr(self, key) is not None:
                self._check_whole(key, 1)
        if isinstance(self.skip_steps, str | Mapping) or not isinstance(self.skip_steps, Iterable):
            raise self._refuse("skip_steps", "a list of steps, such as [120, 121]")
        self.skip_steps = [whole_number(step, "Each of skip_steps") for step in self.skip_steps]
        self._check_schedule()
        self._check_positive("amp_init_scale")
        timeouts = ("hang_timeout_minutes", "collective_timeout_minutes")
        for key in ("grad_clip_max_norm", "save_every_minutes", "time_limit_minutes", *timeouts):
            if getattr(self, key) is not None:
                self._check_positive(key)
        switches = ("amp", "monitor_grad_clip", "save_in_background", "save_frozen_once")
        self._check_type(bool, "true or false", *switches, "deterministic", "rank_invariant")
        self._check_type(str | None, "a logged key such as validation/loss", "best_metric")
        self._check_type(str, '"auto" or the name of a device, such as "cuda:1"', "device")
        self._check_choice("amp_dtype", ("float16", "bfloat16"))
        self._check_choice("on_nonfinite", ("stop", "skip"))
        self._check_choice("best_mode", ("min", "max"))
        if isinstance(self.ntk, Mapping):
            self.ntk = NTKConf(**self.ntk)
        self._check_type(NTKConf, "an NTKConf", "ntk")

    def _check_schedule(self) -> None:
        if not isinstance(self.grad_agg_schedule, Mapping):
            raise self._refuse("grad_agg_schedule", "a dict of batches by step, such as {1000: 8}")
        schedule = by_whole_numbers(self.grad_agg_schedule, "A step of grad_agg_schedule")
        self.grad_agg_schedule = {
            step: whole_number(batches, f"grad_agg_schedule[{step}]")
            for step, batches in schedule.items()
        }

    def _follow(self, keys: Collection[str]) -> None:
        values = dict.fromkeys(keys, self.rec_results_freq)
        vars(self).update(values, _following=values)

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        following = vars(self).get("_following")
        if following and key in (*following, "rec_results_freq"):
            self._follow([other for other in following if other != key])


@dataclass(kw_only=True)
class VariationalTraining(TrainingConf):
    """A `TrainingConf` for physics problems in weak form: which test functions, and how to
    integrate."""

    test_function: str = _REQUIRED
    """The family of test functions, such as "legendre". It is required."""
    use_quadratures: bool = False
    """Integrate by Gauss–Legendre quadrature instead of Monte Carlo."""

    def __post_init__(self, _following: dict[str, Any] | None) -> None:
        super().__post_init__(_following)
        if self.test_function == _REQUIRED:
            raise InputError('VariationalTraining needs test_function, such as "legendre".')
        self._check_type(str, 'the name of a family, such as "legendre"', "test_function")
        self._check_type(bool, "true or false", "use_quadratures")


@dataclass(kw_only=True)
class StopCriterionConf(_Checked):
    """Stop when `metric` has not improved by more than `min_delta` for `patience` steps.

    Pass it to the `Trainer` as `stop`. A run that has stopped stays stopped, until it is started
    with a changed criterion.
    """

    metric: str | None = None
    """A logged key, such as `validation/loss`. None turns the criterion off."""
    min_delta: float | None = None
    """A score must beat the best by more than this, in absolute terms. None means 0."""
    patience: int = 50000
    """How long to wait for a better score, in steps and not in checks."""
    mode: str = "min"
    """Whether the best score is the "min" or the "max"."""
    freq: int | str = 1000
    """The cadence of the checks: a number of steps, or the word "epoch"."""
    strict: bool = False
    """Raise an error, instead of warning, if `metric` should have been logged and wasn't."""

    def __post_init__(self) -> None:
        self._check_type(str | None, "a logged key such as validation/loss", "metric")
        if self.min_delta is not None:
            self._check_positive("min_delta", or_zero=True)
        self._check_whole("patience", 0)
        self._check_choice("mode", ("min", "max"))
        self._check_cadence("freq")
        self._check_type(bool, "true or false", "strict")


def variational_hint(key: str) -> str:
    """Where to find `key`, if it is one that only VariationalTraining has."""
    if key not in ("training.test_function", "training.use_quadratures"):
        return ""
    return (
        'It is for weak forms: use VariationalTraining(test_function="legendre"). In a YAML job, '
        "set test_function under `training:`, or add training=variational_training "
        "training.test_function=legendre to the command."
    )


def register_training_configs() -> None:
    """Put the configs in Hydra's store, in the groups `training` and `stop_criterion`."""
    from hydra.core.config_store import ConfigStore

    store = ConfigStore.instance()
    store.store(group="training", name="default_training", node=TrainingConf)
    store.store(group="training", name="variational_training", node=VariationalTraining)
    store.store(group="stop_criterion", name="default_stop_criterion", node=StopCriterionConf)


def as_training_conf(conf: Any) -> TrainingConf:
    """`conf`, checked. It may also be a section of a Hydra config."""
    variational = isinstance(conf, Mapping) and "test_function" in conf
    checked: TrainingConf = _checked(conf, VariationalTraining if variational else TrainingConf)
    return checked


def as_stop_conf(conf: Any) -> StopCriterionConf:
    """`conf`, checked. None stands for a run without a stop criterion."""
    checked: StopCriterionConf = _checked({} if conf is None else conf, StopCriterionConf)
    return checked


def _checked(conf: Any, kind: type[Any]) -> Any:
    if isinstance(conf, Mapping):
        return kind(**conf)
    if isinstance(conf, kind):
        replace(conf)  # checks it again: a key may have been assigned since it was built
        return conf
    raise InputError(f"Expected a {kind.__name__}, not a {type(conf).__name__}.")
