"""Noticing, counting and logging the samples that cannot be decoded."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from ...core.plan import Context, Origin
from ...errors import DataError
from ...storage.source import UnreadableError
from .samples import SampleDecoder

_log = logging.getLogger("shardpipes")
_FREE_ERRORS = 100
_ERROR_SHARE = 0.1


def attempting(decoder: SampleDecoder) -> Callable[[Any, int, Origin], Any]:
    """Wrap `decoder`, so that it returns a bad sample's error and does not raise it."""

    def attempt(item: Any, key: int, origin: Origin) -> Any:
        try:
            return decoder(item, key, origin)
        except UnreadableError:
            raise
        except DataError as error:
            return DataError(str(error))  # without the traceback, which holds the sample

    return attempt


def error_limit(max_errors: int | None, seen: int) -> float:
    """Return how many of `seen` samples may be bad."""
    return _FREE_ERRORS + _ERROR_SHARE * seen if max_errors is None else max_errors


class ErrorCount:
    """Logs and counts the bad samples that one worker meets in one iteration."""

    def __init__(self, on_error: str, max_errors: int | None, ctx: Context) -> None:
        self._on_error, self._max_errors, self._ctx = on_error, max_errors, ctx
        self._seen = self._bad = 0
        self._latest: DataError | None = None

    def accepts(self, result: Any) -> bool:
        self._seen += 1
        if not isinstance(result, DataError):
            return True
        self._bad, self._latest = self._bad + 1, result
        self._ctx.count_bad()
        if self._bad > error_limit(self._max_errors, self._seen):
            raise self.too_many()
        _log.warning("bad sample %d (%s): %s", self._bad, self._on_error, result)
        return False

    def finish(self) -> None:
        # A worker's share of a tiny dataset may well be its one bad sample.
        if self._bad == self._seen > (self._ctx.workers > 1):
            raise self.too_many()

    def too_many(self) -> DataError:
        return DataError(
            f"{self._bad} of {self._seen} samples are bad. Fix the data or the decoder, or raise "
            f"max_errors=. The latest: {self._latest}"
        )
