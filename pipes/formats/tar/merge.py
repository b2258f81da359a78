"""One field for members that samples hold under different extensions, such as flac and mp3."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...core.field import chosen_fields
from ...errors import DataError, UsageError
from ...storage import Shard
from .names import KEY

Merges = dict[str, tuple[str, ...]]


def checked(merge: Any) -> Merges:
    def is_names(names: Any) -> bool:
        is_list = isinstance(names, list | tuple) and len(names) > 0
        return is_list and all(isinstance(name, str) and name != KEY for name in names)

    if not (isinstance(merge, Mapping) and all(map(is_names, [[*merge], *merge.values()]))):
        raise UsageError(f"merge must be like {{'audio': ['flac', 'mp3']}}, not {merge!r}")
    return {name: tuple(part.lower() for part in parts) for name, parts in merge.items()}


def stored_fields(fields: Sequence[str] | None, merge: Merges) -> list[str] | None:
    """List the extensions that these fields are read from."""
    return None if fields is None else [part for n in fields for part in merge.get(n, [n])]


def merged(
    stored: Mapping[str, Any], merge: Merges, fields: Sequence[str] | None, path: str
) -> dict[str, list[str]]:
    """Map each field to the stored fields that it is read from, in order of preference."""
    merge = {name: tuple(chosen_fields(parts, stored)) for name, parts in merge.items()}
    fields = fields and chosen_fields(fields, stored)
    used = {part for parts in merge.values() for part in parts}.difference(fields or ())
    found = {name: [name] for name in stored if name not in used}
    for name, parts in merge.items():
        if name in stored and name not in parts:
            raise DataError(f"{path} has a field {name!r}; choose another name in merge=")
        if present := [part for part in parts if part in stored]:
            found[name] = present
    return found


def stream_merged(
    read: Callable[[Shard], Iterator[dict[str, Any]]],
    merge: Merges,
    fields: Sequence[str] | None,
    shard: Shard,
) -> Iterator[dict[str, Any]]:
    for sample in read(shard):
        found = merged(sample, merge, fields, shard.path)
        yield {name: sample[parts[0]] for name, parts in found.items()}
