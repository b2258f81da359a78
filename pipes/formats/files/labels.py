"""Converts written labels to numbers."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..._util.arrays import Ints
from ..._util.wording import option
from ...errors import DataError, UsageError
from .columns import ValueColumn, label_column
from .delimited import read_text

LabelType = Literal["int", "float", "name"]
ClassNames = Sequence[str] | str | os.PathLike[str]
"""The names of labels 0, 1, 2..., or a file that holds one on each line."""

_INT = re.compile(r"([+-]?[0-9]{1,18})(?:[.,]00?)?")  # pandas writes "3.0"; "3.000" may be 3000
_SCIENTIFIC = re.compile(r"[+-]?[0-9](?:\.[0-9]{1,30})?[eE]\+?0*[0-5]")  # larger ones lose digits
_FLOAT = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_NUMERIC = re.compile(r"""[-+−('="$€£ ]*\d[\d.,' \xa0\u202f]*(?:[eE][+-]?\d+)?[-)"%$€£ ]*""")  # noqa: RUF001
_HEADING = re.compile(
    r"#.*|(class|label|category)[ _]?names?|classes|labels?|categories|class", re.IGNORECASE
)
_ABSENT = re.compile(r"#?n/?a|nan|null|none|\\n|<na>|[-?]+|#[a-z/0]+[!?]", re.IGNORECASE)


@dataclass(frozen=True)
class Classes:
    """The names that already have numbers: the first is label 0."""

    names: Sequence[str] = ()
    closed: bool = False
    """True if a label must be one of `names`."""

    @staticmethod
    def given(classes: ClassNames) -> "Classes":
        """Parse the classes that a user named. No other labels are allowed."""
        source = option("classes")
        if isinstance(classes, str | os.PathLike):
            source, classes = str(classes), read_text(Path(classes).expanduser()).splitlines()
        lines: dict[str, int] = {}
        for line, name in enumerate(map(class_name, map(str, classes or [""])), 1):
            if not name or lines.setdefault(name, line) != line:
                raise DataError(
                    f"{source} must name each class once, and one on each line; but entry {line} "
                    + (f"repeats {name!r}" if name else "is empty")
                )
        return Classes(list(lines), closed=True)

    def numbered(
        self, labels: Sequence[str], place: Callable[[int], str]
    ) -> tuple[Ints, list[str]]:
        """Return each label's number, and all names. New names follow the known ones, sorted."""
        new = sorted(set(labels).difference(self.names))
        if new and self.closed:
            raise DataError(
                f"{place(labels.index(new[0]))}: the class {new[0]!r} is not in "
                f"{option('classes')}, which starts {self.names[:3]}. Add it there, or correct it."
            )
        if self.closed and _HEADING.fullmatch(first := self.names[0]) and first not in labels:
            raise DataError(
                f"{option('classes')} starts with {first!r}, which no sample has. If that is a "
                "heading, remove it; if it is a class, give it another name."
            )
        names = [*self.names, *new]
        number = {name: n for n, name in enumerate(names)}
        return np.array([number[label] for label in labels], np.int64), names


def class_name(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", "").split()))


def parse_labels(
    values: Sequence[Any], type_: LabelType | None, classes: Classes, place: Callable[[int], str]
) -> ValueColumn:
    """Parse labels into numbers, with class names if any. `place` describes a row for errors."""
    labels = [_text(value, row, place) for row, value in enumerate(values)]
    type_ = type_ or _type_of(labels, classes, place)
    if type_ == "name":
        return label_column(*classes.numbered(labels, place))
    numbers: list[float] = []
    for row, label in enumerate(labels):
        if type_ == "int" and (number := _whole(label)) is not None:
            numbers.append(number)
        elif type_ == "float" and _FLOAT.fullmatch(label) and math.isfinite(float(label)):
            numbers.append(float(label))
        else:
            how = "digits only" if type_ == "int" else "a point, and no thousands separator"
            raise DataError(f"{place(row)}: the label {label!r} is no {type_}; write it with {how}")
    return label_column(np.array(numbers, np.int64 if type_ == "int" else np.float64))


def _whole(label: str) -> int | None:
    label = unicodedata.normalize("NFKC", label).replace("\u2212", "-")
    if _SCIENTIFIC.fullmatch(label) and float(label).is_integer():
        return int(float(label))
    return int(match[1]) if (match := _INT.fullmatch(label)) else None


def _text(value: Any, row: int, place: Callable[[int], str]) -> str:
    if isinstance(value, list | dict):
        raise DataError(
            f"{place(row)}: the label {value!r:.80} is not one number or name. To store it as it "
            f"is, pass {option('labels', False)}, and {option('keep')} with its column."
        )
    if value is None or not (text := class_name(str(value))):
        raise DataError(f"{place(row)}: the label is missing. Fill it in, or remove the row.")
    return text


def _type_of(labels: list[str], classes: Classes, place: Callable[[int], str]) -> LabelType:
    distinct = dict.fromkeys(labels)

    def unclear(label: str, why: str, fix: str) -> UsageError:
        return UsageError(f"{place(labels.index(label))}: the label {label!r} {why}. {fix}.")

    if distinct.keys() <= set(classes.names):
        return "name"
    if None not in map(_whole, distinct):
        return "int"
    if classes.closed:
        return "name"
    as_name = f"Correct it, or pass {option('label_type', 'name')} if it is a class of its own"
    numeric = [label for label in distinct if _NUMERIC.fullmatch(label)]
    if len(numeric) == len(distinct):
        odd = next(label for label in distinct if _whole(label) is None)
        fix = f"Pass {option('label_type', 'float')}, or {option('label_type', 'name')} for classes"
        raise unclear(odd, "is not a plain whole number", fix)
    for label in filter(_ABSENT.fullmatch, distinct):
        if label not in classes.names:
            raise unclear(label, "may stand for a missing value", as_name)
    if numeric:
        word = next(label for label in distinct if not _NUMERIC.fullmatch(label))
        odd, other = (word, numeric[0]) if 2 * len(numeric) > len(distinct) else (numeric[0], word)
        raise unclear(odd, f"stands among labels such as {other!r}", as_name)
    spellings = {name.casefold(): name for name in classes.names}
    for label in distinct:
        other = spellings.setdefault(label.casefold(), label)
        if other != label and label not in classes.names:
            raise unclear(label, f"differs from {other!r} only in letter case", as_name)
    cores = {unicodedata.normalize("NFKC", label).strip(".,;'\""): label for label in distinct}
    if alike := sorted(distinct.keys() - {*cores.values(), *classes.names}):
        why = "differs from another only in punctuation or in the width of its letters"
        raise unclear(alike[0], why, as_name)
    return "name"
