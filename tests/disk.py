"""A disk whose operations a test can count, delay or fail."""

import io
import os


class Disk:
    """Counts the operations that change files under `root`, and lets `before` meet each."""

    def __init__(self, monkeypatch, root, before):
        self.root, self.before, self.operations = str(root), before, []
        for name in ("fsync", "rename", "replace", "mkdir", "unlink", "rmdir"):
            monkeypatch.setattr(os, name, self.watched(name, getattr(os, name)))
        real_open, disk = io.open, self

        class File(io.FileIO):
            def write(self, data):
                disk.meet("write", self.name)
                return super().write(data)

        def watched_open(path, mode="r", *args, **kwargs):
            if mode not in ("wb", "ab"):
                return real_open(path, mode, *args, **kwargs)
            self.meet("open", path)
            return File(path, mode)

        monkeypatch.setattr(io, "open", watched_open)

    def watched(self, name, real):
        def call(target, *args, **kwargs):
            self.meet(name, target)
            return real(target, *args, **kwargs)

        return call

    def meet(self, name, target):
        if "attempts" not in str(target):
            self.operations.append((name, str(target)))
            self.before(len(self.operations))


class Power(BaseException):
    """Nothing can be written once this has been raised."""
