"""From members' names to samples' keys and fields, by WebDataset's rules."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from ...errors import DataError
from .left_out import LeftOut
from .members import Member

KEY = "__key__"
MAX_FIELDS = 4096
_METADATA = re.compile(r"__[^/]*__(?:$|/)").match


def split_name(name: str, dotted_keys: bool) -> tuple[str, str] | None:
    """The key and the field, or None for a member that belongs to no sample."""
    base = name.rfind("/") + 1
    dot = name.rfind(".", base) if dotted_keys else name.find(".", base)
    if dot < 0 or name[base] == ".":  # hidden files: .DS_Store, and the ._* of macOS
        return None
    if "__" in name and (_METADATA(name) or "/__MACOSX/" in "/" + name):
        return None
    return name[:dot], name[dot + 1 :].lower()


def why_no_sample(name: str) -> str:
    """The reason for which `split_name` gave None."""
    return "hidden" if "." in name.rpartition("/")[2] else "dotless"


def sample_members(
    found: Iterable[Member],
    dotted_keys: bool,
    target_of: Callable[[Member], Member | None],
    left_out: LeftOut,
) -> Iterator[tuple[str, str, Member]]:
    """Each member's key and field, and the file that holds its bytes. The rest is counted.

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
        elif split_name(target.name, dotted_keys) != parts:  # tar links a file given twice
            yield *parts, target


def hidden_by_dots(present: Iterable[str], wanted: Collection[str]) -> list[tuple[str, str]]:
    """Pairs such as ("0.mp3", "mp3"): an unwanted field that ends in a wanted one."""
    split = ((name, name.rpartition(".")[2]) for name in present if name not in wanted)
    return [(name, extension) for name, extension in split if extension in wanted]


def is_usual(field: str, wanted: Collection[str]) -> bool:
    """True for a field that shows that its sample's key was split at the right dot."""
    return field != KEY and ("." not in field or field in wanted)


def dotted_key(path: str, field: str) -> DataError:
    return DataError(
        f"{path} has a sample with only fields such as {field!r}, so its key seems to hold a dot. "
        "Pass dotted_keys=True or, if that is a field's name, list it in fields=."
    )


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
        "pass dotted_keys=True."
    )
