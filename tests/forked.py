"""Processes that start at once: forks of one that has imported torch and the Trainer, but none of
a user's code.

They share the seed of `hash()` with each other, and don't go through Python's start and exit.
Whatever depends on those, or on what gets imported, needs a real process.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import multiprocessing.util
import os
import runpy
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

_PRELOADED = (
    "torch._dynamo",  # Any optimizer imports it.
    "pydantic.type_adapter",  # Typer imports it to parse an argument.
    "sklearn.datasets",
    "onward.trainer",
    "onward.yaml_jobs.build",
    "onward.audit.probe",
    "onward.cli",
)


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    server = subprocess.Popen([sys.executable, "-P", __file__], process_group=0, **pipes)
    # xdist kills a worker that is slow to exit, and the server then learns of it only by the end
    # of its input. A fork of ours, such as a rank or a data worker, must not hold that open.
    os.register_at_fork(after_in_child=server.stdin.close)
    atexit.register(server.communicate)
    return server


def call(command, *, stdout, env=None, cwd=None, kill_when=None, **_):
    """Like `subprocess.call` for `python [-P] -m MODULE ...` or `python SCRIPT ...`.

    The process gets SIGKILL as soon as `kill_when()` is true.
    """
    words = [str(word) for word in command[1:] if word != "-P"]
    request = [words, str(cwd or Path.cwd()), dict(env or os.environ), stdout.name]
    _server().stdin.write(f"{json.dumps(request)}\n".encode())
    answers = _server().stdout
    pid = int(answers.readline())
    try:
        while not select.select([answers], [], [], 0.005 if kill_when else None)[0]:
            if kill_when():
                break
    finally:
        # Also when a test times out, or the next one would get this one's exit code.
        if not select.select([answers], [], [], 0)[0]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        code = int(answers.readline())
    return code


def python(*arguments, code=0, **options):
    """Run to the end, and return what was printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        ended_with = call([sys.executable, *arguments], stdout=output, **options)
        printed = output.read()
    assert ended_with == code, printed
    return printed


def onward(*arguments, **options):
    return python("-m", "onward", *arguments, **options)


def _become(words, cwd, env, output):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            sys.path.insert(0, str(Path(words[0]).resolve().parent))
            runpy.run_path(str(Path(words[0]).resolve()), run_name="__main__")
    except SystemExit as leaving:
        return leaving.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _wait_for(child):
    """Its exit code, unless our input ends first: nothing else arrives there while it runs."""
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if select.select([sys.stdin], [], [], 0.01)[0]:
            _end_with_all_children()
    return os.waitstatus_to_exitcode(ended[1])


def _end_with_all_children():
    """They have our command line, and we lead their group. It also skips torch's slow teardown."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            code = _become(*json.loads(line))
            # As at a real exit. On Python 3.14, tqdm's lock would be reported as leaked.
            multiprocessing.util._run_finalizers(0)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)
        print(child, flush=True)
        print(_wait_for(child), flush=True)
    _end_with_all_children()
