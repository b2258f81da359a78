"""Small answers that one process gets from a server for all processes of the machine.

A note is a file in the cache: the XXH3-64 of the rest, and then JSON. A torn one counts as absent.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_digest

from ..cache import Cache, key_of, locked

_VERSION = 1
_BLOCK = 4096
_SHARING = 32


@dataclass(frozen=True)
class Note:
    cache: Cache
    descriptor: int

    def read(self) -> Any:
        """The value, or None if there is none."""
        stored = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        return json.loads(stored[8:]) if stored[:8] == xxh3_64_digest(stored[8:]) else None

    def write(self, value: Any) -> None:
        """Keep `value`, if there is room."""
        text = json.dumps(value).encode()
        checksum = xxh3_64_digest(text)
        # Making room locks the whole cache, so one small note in many does it for them all.
        size = (
            len(text) if len(text) > _BLOCK else _BLOCK * _SHARING * (checksum[0] % _SHARING == 0)
        )
        room = self.cache.room(size) if size else contextlib.nullcontext(True)
        with contextlib.suppress(OSError), room as fits:
            if fits:
                os.pwrite(self.descriptor, checksum + text, 0)
                os.ftruncate(self.descriptor, 8 + len(text))


@contextlib.contextmanager
def note(cache: Cache, *name: str) -> Iterator[Note]:
    """The note of this name. Other threads and processes wait until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(locked(cache.path(key_of(_VERSION, *name), "note")))
        except OSError as error:
            raise cache.unusable(error) from error
        yield Note(cache, descriptor)
