"""Talking to a worker, without ever waiting longer than allowed."""

import json
import os
import select
import subprocess
import time
from contextlib import suppress


class Failed(Exception):
    """The worker gave no result, and has been ended."""


class Worker:
    """Starts at once, and again at the next request after a failure."""

    def __init__(self, command, environment):
        self._command, self._environment = command, os.environ | environment
        self._launch()

    def _launch(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._process = subprocess.Popen(self._command, env=self._environment, **pipes)
        self._greeting = None

    def ready(self, until):
        """Wait for the worker to start, and return what it says of itself."""
        if self._process is None:
            self._launch()
        self._greeting = self._greeting or self._answer(until)
        return self._greeting

    def ask(self, request, until):
        with suppress(BrokenPipeError):  # Reading tells how it ended.
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._answer(until)

    def _answer(self, until):
        output, answer = self._process.stdout, {"error": "it ran out of time"}
        if select.select([output], [], [], max(0, until - time.monotonic()))[0]:
            answer = json.loads(line) if (line := output.readline()) else {}
        if answer and "error" not in answer:
            return answer
        code = self.end()
        raise Failed(answer.get("error", f"its process ended with the code {code}"))

    def end(self):
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        process.stdin.close()
        process.stdout.close()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver may not die.
            return process.wait(2)
