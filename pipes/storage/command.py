"""The output of a `pipe:` command, as a stream."""

import contextlib
import io
import os
import signal
import subprocess
from typing import Any

from ..errors import DataError


class CommandStream(io.RawIOBase):
    """A command's standard output. If the command fails, reading to the end raises an error."""

    def __init__(self, command: str, name: str) -> None:
        self.name = name
        self._owner = os.getpid()
        self._output, theirs = os.pipe()
        try:
            self._process = subprocess.Popen(
                command, shell=True, stdin=subprocess.DEVNULL, stdout=theirs, process_group=0
            )
        finally:
            os.close(theirs)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = os.readv(self._output, [buffer])
        if not size and len(buffer) and (status := self._process.wait()):
            raise DataError(
                f"{self.name} failed with exit status {status}, so its output may be incomplete. "
                "Run the command by hand to see why."
            )
        return size

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        os.close(self._output)
        if os.getpid() == self._owner and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
