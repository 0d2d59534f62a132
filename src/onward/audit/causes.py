"""From where two runs first differ, and what their objects held, to the likely cause."""

from collections.abc import Iterable

from onward.audit.trace import GENERATOR, STATE, Trace
from onward.errors import some

Lost = dict[str, tuple[str, str]]
"""By name, a value before and after the restart."""

_DATA = {"batch": "the data's", "validation batch": "the validation data's"}
_USE_GLOBAL = (
    "Draw from the global generators of torch, NumPy or random, which Onward seeds for every "
    "batch, pass and hook."
)
_SAVE_CALLBACK = "Save it in on_checkpoint_save, and take it back in on_checkpoint_load."
_SAVE_OTHER = (
    "Compute it from the step, make it a buffer of the model, or put its owner into "
    "TrainState(extras=...)."
)


def of_repeat(step: int, kind: str, straight: Trace, repeated: Trace) -> str:
    unseeded = [
        name
        for name in _generators(straight, _DATA.get(kind, ""))
        if straight.held_at_restart[name] != repeated.held_at_restart.get(name)
    ]
    if step == straight.first and kind in STATE:
        what = "the model" if kind == "model tensor" else "this"
        return f"{what} is built without a seed. Call setup(conf) before building it."
    if unseeded:
        return f"a private generator without a seed: {some(unseeded, 3)}. {_USE_GLOBAL}"
    if kind in _DATA:
        return (
            "the dataset has a private generator without a seed, is made from random numbers "
            f"before setup(conf), or follows the order of a set or a folder. {_USE_GLOBAL} "
            "Sort what has no order."
        )
    if (step, kind in STATE) == (straight.restart, True) or step == straight.restart + 1:
        return (
            f"saving changes the run: only the repeated one saved after step {straight.restart}. "
            "on_checkpoint_save and state_dict must change nothing, and log nothing."
        )
    if kind in ("loss", "gradient"):
        return (
            "loss_fn or the model uses something that was made without a seed and isn't in the "
            "model's state_dict, or a kernel isn't deterministic. Call setup(conf) first, and on a "
            "GPU also set deterministic=True in the TrainingConf."
        )
    cause = f"it depends on the clock, or on a private generator without a seed. {_USE_GLOBAL}"
    return cause + (" Log measurements under performance/." if kind == "logged value" else "")


def of_restart(step: int, kind: str, lost: Lost, schedulers: list[str], straight: Trace) -> str:
    if step == straight.restart:
        return (
            "it doesn't come back as it was saved. Look at load_state_dict and on_checkpoint_load, "
            "and keep every trained tensor in the model or in TrainState(extras=...)."
        )
    if kind in _DATA:
        # A worker draws from its own copy, so here the generator may look untouched.
        if generators := _generators(straight, _DATA[kind]):
            return _private_generator([name for name in generators if name in lost] or generators)
        if not any(name.startswith(("the callback", _DATA[kind])) for name in lost):
            return (
                "the dataset, its collate_fn or its order has a private generator, or remembers "
                f"what it gave before. {_USE_GLOBAL}"
            )
    elif schedulers and kind not in ("loss", "gradient"):
        return left_out(schedulers[0].removeprefix("scheduler "))
    # Had the data's state mattered, a batch would have differed first.
    unrelated = ("scheduler ", *(prefix for key, prefix in _DATA.items() if key != kind))
    lost = {name: values for name, values in lost.items() if not name.startswith(unrelated)}
    if generators := [name for name, (before, _) in lost.items() if before.startswith(GENERATOR)]:
        return _private_generator(generators)
    if lost:
        return f"unsaved state: {_changes(lost)} {_remedy(lost)}"
    if kind == "optimizer setting":
        return left_out("that sets it")
    return f"a callback, loss_fn or the optimizer has unsaved state. {_SAVE_CALLBACK}"


def left_out(scheduler: str) -> str:
    return (
        f"the scheduler {scheduler} is left out of the state, so a restart begins its schedule "
        "again. Pass it as TrainState(scheduler=...), which steps it after each update. To go on "
        "stepping it yourself, put it into TrainState(extras=...)."
    )


def harmless_so_far(lost: Lost) -> str:
    return f"{_changes(lost)} That did no harm in these steps, but it may later. {_remedy(lost)}"


def _private_generator(names: Iterable[str]) -> str:
    return f"a private generator, which a restart sets back: {some(names, 3)}. {_USE_GLOBAL}"


def _generators(trace: Trace, prefix: str) -> list[str]:
    held = trace.held_at_restart.items()
    return [name for name, text in held if name.startswith(prefix) and text.startswith(GENERATOR)]


def _changes(lost: Lost) -> str:
    lists = tuple(name.removesuffix(" (its length)") + "[" for name in lost if name.endswith(")"))
    changes = [
        f"{name} from {before} to {after}"
        for name, (before, after) in lost.items()
        if not name.startswith(lists)  # A list's length says it all.
    ]
    return f"the restart changed {some(changes, 3)}."


def _remedy(lost: Lost) -> str:
    return _SAVE_CALLBACK if any(name.startswith("the callback") for name in lost) else _SAVE_OTHER
