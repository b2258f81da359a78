"""Opens npy files as a `Dataset`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xxhash

from ..._util.randomness import derive
from ..._util.threads import for_each
from ..._util.validate import check_choice, check_int
from ..._util.wording import option
from ...core.dataset import Dataset
from ...core.patch import Patch, fields_to_cut, patch_from, sizes_of
from ...core.patched import cut
from ...errors import DataError, UsageError
from ...storage import File, Files, Shard
from ...storage.shard import REMOTE_THREADS, is_distant, name_of, open_file
from ..token_headers import refuse_header
from . import header
from .chunks import ArrayChunks
from .header import StoredArray, dotted
from .pairing import check_aligned

_HEAD = 512
_PROBED_FILES = 4
_PROBE_BYTES = 256


def open_npy(
    shards: Sequence[Shard] | Mapping[str, Sequence[Shard]],
    fields: Sequence[str] | None = None,
    *,
    field: str = "data",
    stacked: bool = True,
    patch: Patch | Sequence[int] | None = None,
    around: Any = None,
    dtype: Any = None,
    shape: Sequence[int] = (),
    offset: int | None = None,
) -> Dataset:
    """Read the headers of aligned sets of npy, npz or headerless files.

    Arrays that `fields` leaves out need not be readable, nor agree with the others.
    """
    check_choice("stacked", stacked, True, False)
    patch = patch_from(patch, around)
    fields = fields_to_cut(fields, patch)
    sources = shards if isinstance(shards, Mapping) else {field: shards}
    shape = sizes_of("shape", shape)
    offset = None if offset is None else check_int("offset", offset, 0)
    if dtype is None and (shape or offset):
        name = "shape= describes the rows" if shape else "offset= describes the start"
        raise UsageError(f"{name} of headerless files; give {option('dtype')} with it")
    contents = _FileArrays(sources, fields, header.bare_dtype(dtype), shape, offset, stacked)
    files = Files(contents.shards)
    tables = {
        name: ArrayChunks.of(name, files, list(arrays.items()), stacked)
        for name, arrays in contents.arrays().items()
    }
    check_aligned(
        {n: (t.starts, [t.path(k) for k in range(len(t.file))]) for n, t in tables.items()}
    )
    first = next(iter(tables.values()))
    dataset = Dataset(
        [files.shards[number] for number in first.file],
        first.starts,
        {name: table.column() for name, table in tables.items()},
        sum(shard.size for shard in files.shards),
    )
    places = "()"
    if patch is not None:
        dataset = cut(dataset, patch, {name: table.boxes() for name, table in tables.items()})
        places = dataset.places.key
    parts = (contents.identity(), bool(stacked), places, str(first.dtype), len(first))
    return replace(dataset, identity=derive("npy", *parts))


class _FileArrays:
    """Reads the files' headers, and collects the arrays in each file."""

    def __init__(
        self,
        sources: Mapping[str, Sequence[Shard]],
        fields: Sequence[str] | None,
        dtype: np.dtype[Any] | None,
        shape: tuple[int, ...],
        offset: int | None,
        stacked: bool,
    ) -> None:
        if not sources or not all(sources.values()):
            raise UsageError("every field needs at least one npy file")
        self.shards = [shard for group in sources.values() for shard in group]
        self._source = [name for name, group in sources.items() for _ in group]
        self._alone = len(sources) == 1
        self._fields = [fields] if isinstance(fields, str) else fields
        self._dtype, self._shape, self._offset, self._stacked = dtype, shape, offset, stacked
        self._empty: set[int] = set()
        self._found: list[dict[str, StoredArray]] = [{} for _ in self.shards]
        self._keys = [0] * len(self.shards)
        self._offered: dict[str, None] = {}
        remote = any(map(is_distant, self.shards))
        for_each(self._visit, len(self.shards), REMOTE_THREADS if remote else 1)

    def identity(self) -> int:
        return derive(*self._keys, *filter(None, [self._offset]))

    def arrays(self) -> dict[str, dict[int, StoredArray]]:
        """Return each field's arrays, by file number."""
        fields: dict[str, dict[int, StoredArray]] = {}
        models: dict[str, int] = {}
        filled = {source for n, source in enumerate(self._source) if n not in self._empty}
        for number, found in enumerate(self._found):
            if number in self._empty and self._source[number] in filled:
                continue
            model = models.setdefault(self._source[number], number)
            if found.keys() != self._found[model].keys():
                raise DataError(
                    f"{self.shards[number].path} has the fields {list(found)}, but "
                    f"{self.shards[model].path} has {list(self._found[model])}. List files of one "
                    f"kind, or choose what they share with {option('fields')}."
                )
            for name, array in found.items():
                if model == number and name in fields:
                    raise UsageError(f"two sources give the field {name!r}; rename one of them")
                fields.setdefault(name, {})[number] = array
        wanted = list(fields) if self._fields is None else self._fields
        if not wanted or any(name not in fields for name in wanted):
            raise UsageError(
                f"{self.shards[0].path} does not have the fields {list(wanted)}; "
                f"choose from {', '.join(map(repr, sorted(self._offered)))}"
            )
        return {name: fields[name] for name in wanted}

    def _visit(self, number: int) -> None:
        shard = self.shards[number]
        file = open_file(shard)
        head = file.read(0, min(file.size, _HEAD)).tobytes()
        empty = []
        for member, read in self._members(shard, file, head).items():
            name = self._name(number, member)
            # An unwanted member of an npz is not even parsed, as it may hold objects.
            if member and not any(f"{f}.".startswith(f"{name}.") for f in self._fields or [name]):
                self._offered[name] = None
                continue
            whole = read()
            empty.append(self._has_no_rows(whole))
            for part, array in whole.fields(member):
                name = self._name(number, part)
                self._offered[name] = None
                if self._fields is None or name in self._fields:
                    self._found[number][name] = array
        if empty and all(empty):
            self._empty.add(number)
        if number % -(-len(self.shards) // _PROBED_FILES) == 0:
            head += probe(file)
        self._keys[number] = derive(name_of(shard), shard.size, xxhash.xxh3_64_intdigest(head))

    def _has_no_rows(self, array: StoredArray) -> bool:
        """True for a chunk without rows. Its dtype is ignored, since np.array([]) is float64."""
        return self._stacked and array.shape[:1] == (0,)

    def _members(
        self, shard: Shard, file: File, head: bytes
    ) -> dict[str, Callable[[], StoredArray]]:
        if head.startswith(header.ZIP_MAGICS) and (self._dtype is None or ".npz" in file.path):
            entries = header.npz_members(shard)
            return {name: partial(header.read_member, file, e) for name, e in entries.items()}
        return {"": partial(self._array, file, head)}

    def _array(self, file: File, head: bytes) -> StoredArray:
        if self._dtype is not None and not head.startswith(header.MAGIC):
            if self._offset is None:
                refuse_header(file.path, head)
            return header.read_bare(file, self._dtype, self._shape, self._offset or 0)
        if self._offset and self._alone:
            raise UsageError(f"{file.path} has a header that says where it ends; leave offset= out")
        array = header.read_npy(file, 0, file.size, file.path)
        if self._has_no_rows(array):
            return array
        if self._shape and self._alone and array.shape[1:] != self._shape:
            raise UsageError(
                f"{file.path} has a header that gives its shape as {array.shape}; leave shape= out"
            )
        # Beside headerless files, aligned labels may well be npy files of another type.
        if self._dtype is not None and (self._alone or array.dtype.kind == "V"):
            return header.retyped(array, self._dtype, file.path)
        return array

    def _name(self, number: int, part: str) -> str:
        return part if part and self._alone else dotted(self._source[number], part)


def probe(file: File) -> bytes:
    """Read bytes from the middle and the end, to distinguish files with equal headers."""
    size = min(file.size, _PROBE_BYTES)
    return b"".join(file.read((file.size - size) // part, size).tobytes() for part in (2, 1))
