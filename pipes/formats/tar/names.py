"""Derives samples' keys and fields from members' names, by WebDataset's rules."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from ..._util.wording import option
from ...codecs import is_image
from ...core.field import is_chosen
from ...errors import DataError
from .left_out import LeftOut
from .members import Member

KEY = "__key__"
MAX_FIELDS = 4096
_ANY_DENSITY_CELLS, _MAX_CELLS_A_MEMBER = 1 << 20, 32
_METADATA = re.compile(r"__[^/]*__(?:$|/)").match


def split_name(name: str, dotted_keys: bool) -> tuple[str, str] | None:
    """Split a name into key and field. Return None for a member that belongs to no sample."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base) if dotted_keys else name.find(".", base)
    if dot < 0 or name[base] == ".":  # hidden files: .DS_Store, and the ._* of macOS
        return None
    if "__" in name and (_METADATA(name) or "/__MACOSX/" in "/" + name):
        return None
    return name[:dot], name[dot + 1 :].lower()


def why_no_sample(name: str) -> str:
    """Return the reason why `split_name` rejected a name."""
    return "hidden" if "." in name.rpartition("/")[2] else "dotless"


def sample_members(
    found: Iterable[Member],
    dotted_keys: bool,
    target_of: Callable[[Member], Member | None],
    left_out: LeftOut,
) -> Iterator[tuple[str, str, Member]]:
    """Yield each member's key, field, and the file with its bytes. Count others in `left_out`.

    `target_of` gives the file to which a link leads.
    """
    for member in found:
        if not (parts := split_name(member.name, dotted_keys)):
            left_out.add(why_no_sample(member.name), member.name)
        elif member.type == "file":
            yield *parts, member
        elif member.type == "special":
            left_out.add("special", member.name)
        elif not (target := target_of(member)):
            left_out.add("dangling", member.name)
        # Skips a link to itself, which tar makes of a file given twice.
        elif split_name(target.name, dotted_keys) != parts:
            yield *parts, target


def is_wanted(field: str, wanted: Collection[str]) -> bool:
    return field in wanted or any(is_chosen(field, each) for each in wanted)


class DottedKeys:
    """Raises if keys seem to hold dots.

    Such a dot hides a sample's wanted fields or, if no fields are named, joins samples.
    """

    def __init__(self, path: str, wanted: Collection[str] | None) -> None:
        self._path, self._wanted = path, wanted or ()
        self._plain: set[str] = set(self._wanted)
        self._suspects: dict[str, str] = {}  # by their last extension

    def check(self, fields: Collection[str]) -> None:
        """Record the fields of one sample, and raise if a key seems to hold a dot."""
        usual = [name for name in fields if "." not in name or is_wanted(name, self._wanted)]
        if set(usual) <= {KEY}:
            counts = Counter(name.rpartition(".")[2] for name in fields)
            for name in set(fields).difference(usual):
                if counts[extension := name.rpartition(".")[2]] > (not self._wanted):
                    self._suspects[extension] = min(name, self._suspects.get(extension, name))
        elif not self._wanted and len(self._plain) < MAX_FIELDS:
            self._plain.update(usual)
        if self._suspects and (found := self._plain & self._suspects.keys()):
            raise DataError(
                f"{self._path} has a sample with only fields such as "
                f"{self._suspects[min(found)]!r}, so its key seems to hold a dot. Pass "
                f"{option('dotted_keys', True)} or, if that is a field's name, list it in "
                f"{option('fields')}."
            )


def kind_of(fields: list[str]) -> str:
    """Choose the kind of a merged field for `decode`: "image" only if all parts are images."""
    if len(fields) > 1:
        return "image" if all(map(is_image, fields)) else "bin"
    return "" if fields == [KEY] else fields[0].rpartition(".")[2]


def check_dense(path: str, fields: int, samples: int, members: int) -> None:
    """Raise if a table with a cell for each field of each sample would be mostly empty."""
    if fields > MAX_FIELDS or fields * samples > max(
        _ANY_DENSITY_CELLS, _MAX_CELLS_A_MEMBER * members
    ):
        raise too_many_fields(path)


def check_new_field(path: str, key: str, field: str, present: Collection[str]) -> None:
    if field in present or field == KEY:
        raise DataError(
            f"{path}: sample {key!r} has the field {field!r} twice. Pack it again with one member "
            "for each name; extensions that differ only in case count as one."
        )
    if len(present) >= MAX_FIELDS:
        raise too_many_fields(path)


def too_many_fields(path: str) -> DataError:
    return DataError(
        f"{path} has too many distinct fields (at most {MAX_FIELDS}, most of them in many "
        "samples). A field is all that follows a name's first dot: if the keys contain dots, "
        f"pass {option('dotted_keys', True)}."
    )
