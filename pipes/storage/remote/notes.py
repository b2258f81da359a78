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

from ..cache import Cache, is_full, key_of, locked, write_at

_VERSION = 1
_BLOCK = 4096
_SHARING = 32


@dataclass(frozen=True)
class Note:
    cache: Cache
    descriptor: int | None
    """None if the disk is too full even for an empty file."""

    def read(self) -> Any:
        """The value, or None if there is none."""
        if self.descriptor is None:
            return None
        stored = os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)
        return json.loads(stored[8:]) if stored[:8] == xxh3_64_digest(stored[8:]) else None

    def write(self, value: Any) -> None:
        """Keep `value`, if there is room."""
        text = json.dumps(value).encode()
        checksum = xxh3_64_digest(text)

        def store() -> None:
            if self.descriptor is not None:
                write_at(self.descriptor, checksum + text, 0)
                os.ftruncate(self.descriptor, 8 + len(text))

        with contextlib.suppress(OSError):
            if len(text) > _BLOCK:
                self.cache.admit(len(text), store)
            elif checksum[0] % _SHARING == 0:  # one small note in many is counted for them all
                self.cache.admit(_BLOCK * _SHARING, store)
            else:
                store()


@contextlib.contextmanager
def note(cache: Cache, *name: str) -> Iterator[Note]:
    """The note of this name. Other threads and processes wait until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = stack.enter_context(locked(cache.path(key_of(_VERSION, *name), "note")))
        except OSError as error:
            if not is_full(error):
                raise cache.unusable(error) from error
            descriptor = None
        yield Note(cache, descriptor)
