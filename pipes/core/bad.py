"""Carries samples that a reader cannot parse to a later `decode`, which skips or replaces them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import DataError
from .lazy import Wrapper

BAD: Any = object()
"""The only key of a bad sample; its value is the error message. No stored field has this name."""


class BadSampleError(DataError):
    """One sample cannot be parsed. The other samples are not affected."""


def raise_if_bad(sample: Any) -> Any:
    if BAD in sample:
        raise BadSampleError(sample[BAD])
    return sample


@dataclass(frozen=True)
class Tolerant(Wrapper):
    """The samples of `source`, with `{BAD: message}` in place of each `BadSampleError`."""

    def __iter__(self) -> Iterator[Any]:
        done = 0
        while done < len(self):
            try:
                for sample in self.source.slice(done, len(self)):
                    done += 1
                    yield sample
            except BadSampleError as error:
                done += 1
                yield {BAD: str(error)}
