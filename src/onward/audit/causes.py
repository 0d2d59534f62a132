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
    "Make it an attribute of the model, or of a module that loss_fn uses: Onward saves their "
    "numbers, tensors and generators. Or put its owner into TrainState(extras=...)."
)
_SAVE_DATA = (
    "A dataset isn't saved, so the script must build the same one at each start. If a callback "
    "changes it, let that make the change again in on_checkpoint_load."
)


def of_repeat(step: int, kind: str, straight: Trace, repeated: Trace) -> str:
    """Why two straight runs first differ at `step`, in a value of this `kind`."""
    unseeded = [
        name
        for name in _generators(straight, _DATA.get(kind, ""))
        if straight.held_at_restart[name] != repeated.held_at_restart.get(name)
    ]
    if step == straight.first and kind in STATE:
        what = "the model" if kind == "model tensor" else "this"
        return f"{what} is built without a seed. Call setup(conf) before building it."
    if kind == "batch" and step == straight.restart + 1:  # A save looks at the next batch.
        return of_restart(step, kind, {}, [], straight)
    if unseeded:
        return f"a private generator without a seed: {some(unseeded, 3)}. {_USE_GLOBAL}"
    if kind in _DATA:
        return (
            "the dataset has a private generator without a seed, is made from random numbers "
            f"before setup(conf), or follows the order of a set or a folder. {_USE_GLOBAL} "
            "Sort what has no order. Or the data itself changes from one start to the next."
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
    cause = (
        "it depends on the clock, on the order of a set, or on a private generator without a seed. "
        f"{_USE_GLOBAL}"
    )
    return cause + (" Log measurements under performance/." if kind == "logged value" else "")


def of_restart(step: int, kind: str, lost: Lost, schedulers: list[str], straight: Trace) -> str:
    """Why a job that repeats is changed by a restart. `schedulers` are those that it set back."""
    if step == straight.restart:
        return (
            "it doesn't come back as it was saved. Look at its load_state_dict, and at what "
            "on_checkpoint_load changes."
        )
    if kind in _DATA:
        of_data = {name: values for name, values in lost.items() if name.startswith(_DATA[kind])}
        of_callbacks = any(name.startswith("the callback") for name in lost)
        # A worker draws from its own copy, so here the generator may look untouched.
        if generators := _generators(straight, _DATA[kind]):
            return _private_generator([name for name in generators if name in lost] or generators)
        if kind == "batch" and straight.has_stream and not of_callbacks:
            return of_stream(of_data)
        if of_data and not of_callbacks:
            return f"the data has changed: {_changes(of_data)} {_SAVE_DATA}"
        if not of_callbacks:
            return (
                "the data has changed, or the dataset, its collate_fn or its order has a private "
                f"generator or remembers what it gave before. {_USE_GLOBAL}"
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


def of_stream(lost: Lost) -> str:
    return (
        "the stream doesn't come back to its place, so a resume loses or repeats examples"
        f"{f': {_changes(lost)}' if lost else '.'} Its state_dict must hold all that decides what "
        "comes next: buffers, generators, the epoch, and the same of any stream inside it. One "
        "without a state_dict is replayed, and must take its epoch from set_epoch."
    )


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
    if any(name.startswith("the callback") for name in lost):
        return _SAVE_CALLBACK
    return _SAVE_DATA if all(name.startswith((*_DATA.values(),)) for name in lost) else _SAVE_OTHER
