"""`python -m onward.audit.child PLAN`: run the user's job under a probe, and write its trace."""

import inspect
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from onward.audit import streams
from onward.audit.probe import EndOfCheck, Probe
from onward.audit.trace import Plan, Trace, is_script
from onward.conf import as_training_conf
from onward.distributed.mesh import explaining_absent_ranks
from onward.errors import DivergenceWarning, OnwardError, OnwardWarning
from onward.runfolder.folder import RunFolder
from onward.trainer import Result, Trainer


def main(plan: Plan) -> None:
    trace = Trace()
    _collect_warnings(trace)
    _divert_trainers(plan, trace)
    try:
        (_run_script if is_script(plan.target) else _run_job)(plan)
    except Exception as error:
        _fail(plan, error)


def _run_script(plan: Plan) -> None:
    path = Path(plan.target).resolve()
    sys.argv = [plan.target, *plan.arguments]
    sys.path.insert(0, str(path.parent))
    with explaining_absent_ranks(
        "A check runs in one process only. Let the script build the whole model when "
        "torch.distributed.is_initialized() is false, and check that."
    ):
        runpy.run_path(str(path), run_name="__main__")


def _run_job(plan: Plan) -> None:
    from onward.yaml_jobs.build import build_job, make_trainer
    from onward.yaml_jobs.compose import compose

    config = compose(plan.target, plan.arguments)
    config.run_dir, config.loggers = plan.run_dir, []  # Any ${run_dir} follows.
    make_trainer(build_job(config), config).fit()


def _collect_warnings(trace: Trace) -> None:
    show = warnings.showwarning
    warnings.simplefilter("default", OnwardWarning)

    def collect(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, DivergenceWarning):
            trace.divergence = str(message).partition(" To test the job:")[0]
        elif issubclass(category, OnwardWarning):
            trace.notes.append(str(message))
        show(message, category, *args, **kwargs)

    warnings.showwarning = collect


def _divert_trainers(plan: Plan, trace: Trace) -> None:
    """Give every Trainer the scratch folder, no loggers and a probe. The process ends with the
    first fit."""
    init, fit = Trainer.__init__, Trainer.fit
    training = False

    def diverted_init(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        if training:  # A callback's own Trainer is part of what is being checked.
            given.update(run_dir=None, loggers=())
            return init(**given)
        callbacks, loss_fn = given.get("callbacks", ()), given["loss_fn"]
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, Mapping):
            return init(*args, **kwargs)  # The Trainer refuses them with its own message.
        given["callbacks"] = list(callbacks)
        probe = Probe(plan, trace, given)
        conf = as_training_conf(given["conf"])  # No copy: a callback may change the script's.
        conf.save_every_minutes = conf.time_limit_minutes = conf.hang_timeout_minutes = None
        given |= {
            "conf": conf,
            "run_dir": plan.run_dir,
            "loggers": (),
            "callbacks": [probe, *given["callbacks"]],
            "loss_fn": {name: probe.watch(function) for name, function in loss_fn.items()}
            if isinstance(loss_fn, Mapping)
            else probe.watch(loss_fn),
        }
        return init(**given)

    def diverted_fit(trainer: Trainer) -> Result:
        nonlocal training
        if training:
            return fit(trainer)
        training = True
        _collect_warnings(trace)  # Again, since the script may have silenced or diverted them.
        try:
            job = trainer._plan()
            trace.has_stream = job.data.is_stream
            if plan.stream_file is not None:
                if Path(plan.stream_file).exists():
                    streams.resume_once(job, plan, trace)
                else:
                    streams.resume_at_many_places(job, plan, trace)
                raise EndOfCheck
            fit(trainer)
        except EndOfCheck:
            for line in RunFolder(Path(plan.run_dir)).lines():
                step = line.pop("step")
                trace.add(step, "logged value", {key: repr(value) for key, value in line.items()})
            trace.write(Path(plan.trace_file))
            _exit_at_once(0)
        except BaseException as error:
            _fail(plan, error)
        raise AssertionError("The probe ends every fit.")

    Trainer.__init__ = diverted_init  # type: ignore[method-assign]
    Trainer.fit = diverted_fit  # type: ignore[method-assign, assignment]


def _fail(plan: Plan, error: BaseException) -> NoReturn:
    if isinstance(error, OnwardError):
        message = " ".join([str(error), *getattr(error, "__notes__", ())])
        Trace(error=message).write(Path(plan.trace_file))
    traceback.print_exception(error)
    _exit_at_once(1)


def _exit_at_once(code: int) -> NoReturn:
    # Not by an exception: the script's `finally` might save this model over a real one.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    main(Plan.read(Path(sys.argv[1])))
