"""Checks that the files of aligned fields belong together, by their counts and their names."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np

from ..._util.arrays import Ints
from ..._util.wording import option
from ...errors import DataError

_WORDS = re.compile(r"[0-9]+|[^\W\d_]+")


def check_aligned(fields: Mapping[str, tuple[Ints, Sequence[str]]], hint: str = "") -> None:
    """Raise unless the fields are aligned. Each is given as (its files' starts, their paths)."""
    (name, (starts, paths)), *others = fields.items()
    for other, (other_starts, other_paths) in others:
        if other_starts[-1] != starts[-1]:
            raise DataError(
                f"field {other!r} ({other_paths[0]} and on) has {other_starts[-1]} samples, but "
                f"{name!r} ({paths[0]} and on) has {starts[-1]}. Aligned fields need the "
                "same count: look for a missing file, or choose some with "
                f"{option('fields')}.{hint}"
            )
        if np.array_equal(starts, other_starts):  # else they are chunked differently
            _check_paired(paths, other_paths)


def _check_paired(first: Sequence[str], second: Sequence[str]) -> None:
    """Raise if paired paths are named in one style but have different ids, such as case numbers."""
    if not set(first).isdisjoint(second):  # pairs made of one set of files, as for registration
        return
    ours, theirs = _cases(first), _cases(second)
    numbered = all(word.isdecimal() for case in (*ours, *theirs) for word in case)
    same_style = len(ours[0]) == len(theirs[0]) if numbered else not set(ours).isdisjoint(theirs)
    for path, other, case, other_case in zip(first, second, ours, theirs, strict=True):
        if same_style and case != other_case:
            raise DataError(
                f"{path} would be paired with {other}, which is another case by its name. Add or "
                "remove the file that only one field has. To pair files whatever their names, "
                "read each field with a pipe of its own, and zip() those."
            )


def _cases(paths: Sequence[str]) -> list[tuple[str, ...]]:
    """Split each path into words and numbers, and drop those that all start or end with."""
    names = [[w.lstrip("0") or "0" for w in _WORDS.findall(path.casefold())] for path in paths]
    start = _shared_words(names)
    names = [name[start:] for name in names]
    end = _shared_words([name[::-1] for name in names])
    return [tuple(name[: len(name) - end]) for name in names]


def _shared_words(names: Sequence[Sequence[str]]) -> int:
    """Count the words with which all names start."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*names, strict=False))))
