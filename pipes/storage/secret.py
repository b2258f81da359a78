"""Keys and tokens, which reach this job's processes but never a saved pickle."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, TypeVar

from ..errors import UsageError

T = TypeVar("T", str, bytes)

_SALT = os.urandom(16)
_pickled: dict[bytes, Any] = {}
"""The secrets that were left out of pickles, by handle. Forked processes inherit them."""
_sending = ContextVar("sending", default=False)


@dataclass(frozen=True)
class Secret(Generic[T]):
    """A value that pickles as a handle, unless the pickle is on its way to a worker."""

    _value: T | None = field(repr=False)

    def reveal(self) -> T:
        if self._value is None:
            raise UsageError(
                "this pipe was pickled by another process, and a pickle holds no key, token or "
                "signed URL. Build the pipe in this process, or take the credentials from the "
                "environment or a credential_provider."
            )
        return self._value

    def __reduce__(self) -> tuple[Any, ...]:
        if _sending.get() or get_spawning_popen():
            return _whole(self)
        handle = hashlib.blake2b(ascii(self._value).encode(), key=_SALT, digest_size=16).digest()
        _pickled[handle] = self._value
        return _by_handle, (handle,)


def _whole(secret: Secret[Any]) -> tuple[Any, ...]:
    return Secret, (secret._value,)


def _by_handle(handle: bytes) -> Secret[Any]:
    return Secret(_pickled.get(handle))


def revealed(value: T | Secret[T]) -> T:
    return value.reveal() if isinstance(value, Secret) else value


@contextlib.contextmanager
def sending_secrets() -> Iterator[None]:
    """Put secrets into the pickles of this block, which go straight to workers."""
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)


ForkingPickler.register(Secret, _whole)
