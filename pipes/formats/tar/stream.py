"""Samples from a tar file that is read from front to back."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, BinaryIO

from ...core.field import chosen_fields, is_pattern
from ...errors import DataError, UsageError
from ...storage import Shard
from ..compressed import Inflated, codec_of
from .left_out import LeftOut, Reporter
from .links import targets_of
from .members import BLOCK, Member, cut_short, is_header, members
from .names import KEY, MAX_FIELDS, DottedKeys, check_new_field, is_wanted, sample_members

_MAX_SAMPLE_BYTES = 2 << 30
_PIECE = 4 << 20  # limits the memory that a header's claimed size can take
_REMEMBERED_KEYS = 1 << 18


def compression_of(head: bytes) -> str | None:
    """Detect the codec from a file's first block.

    A valid tar header means none, even if the member's name looks like a codec's magic number.
    """
    return None if len(head) == BLOCK and is_header(head) else codec_of(head)


def stream_samples(
    shard: Shard, *, fields: Sequence[str] | None, dotted_keys: bool, reporter: Reporter
) -> Iterator[dict[str, Any]]:
    """Yield each sample as soon as the next one's first header shows that it is complete."""
    seen: set[str] = set()
    dots = DottedKeys(shard.path, fields)
    previous: tuple[str, ...] = ()
    left_out, has_pattern = LeftOut(), any(map(is_pattern, fields or ()))
    with ExitStack() as stack:
        stack.callback(reporter.report, {shard.path: left_out})
        for sample in _samples(_Archive(shard, stack), fields, dotted_keys, left_out):
            if len(seen) < MAX_FIELDS:
                seen.update(sample)
            if (shape := tuple(sample)) != previous:
                dots.check(previous := shape)
            if fields is not None:
                names = chosen_fields(fields, sample) if has_pattern else fields
                sample = {name: sample[name] for name in names if name in sample}
            if not has_pattern or sample.keys() - {KEY}:
                yield sample
    if fields and seen and seen.isdisjoint(chosen_fields(fields, seen)):
        raise UsageError(
            f"{shard.path} has no field {fields[0]!r}; choose from "
            f"{', '.join(map(repr, sorted(seen)))}"
        )


def _samples(
    archive: _Archive, fields: Sequence[str] | None, dotted_keys: bool, left_out: LeftOut
) -> Iterator[dict[str, Any]]:
    history = _History(path := archive.shard.path)
    sample: dict[str, Any] = {}
    held = 0
    found = archive.members()
    for key, field, member in sample_members(found, dotted_keys, archive.target_of, left_out):
        if key != sample.get(KEY):
            history.close(sample)
            history.admit(key, field)
            if sample:
                yield sample
            sample, held = {KEY: key}, 0
        check_new_field(path, key, field, sample)
        sample[field] = None
        if fields is None or is_wanted(field, fields):
            held += member.size
            if held > _MAX_SAMPLE_BYTES:
                raise DataError(
                    f"{path}: sample {key!r} passes the limit of {_MAX_SAMPLE_BYTES} bytes for a "
                    "streamed sample. Index the uncompressed file with `shardpipes index`."
                )
            sample[field] = archive.read(member)
            if len(sample[field]) < member.size:
                raise cut_short(path)
    history.close(sample)
    if sample:
        yield sample


class _Archive:
    """A streamed tar. It yields members in order, and reads the current one or a link's target.

    A stream cannot go back. So at the first link, the file is read twice more: to find where all
    links lead, and to copy those members to a temporary file.
    """

    def __init__(self, shard: Shard, stack: ExitStack) -> None:
        self.shard, self._stack = shard, stack
        self._source = _Forward(stack.enter_context(shard.open()), shard.path)
        self._targets: dict[Member, Member] | None = None
        self._copied: dict[Member, int] = {}

    def members(self) -> Iterator[Member]:
        return members(self._source.read, self.shard.path)

    def target_of(self, link: Member) -> Member | None:
        if self._targets is None:
            with ExitStack() as stack:
                self._targets = targets_of(_Archive(self.shard, stack).members())
            if self._targets:
                self._copy(set(self._targets.values()))
        return self._targets.get(link)

    def read(self, member: Member) -> bytes:
        if member not in self._copied:
            return self._source.read(member.offset, member.size)
        self._copies.seek(self._copied[member])
        return self._copies.read(member.size)

    def _copy(self, targets: set[Member]) -> None:
        self._copies = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with self.shard.open() as stream:
            source = _Forward(stream, self.shard.path)
            found = filter(targets.__contains__, members(source.read, self.shard.path))
            for member in islice(found, len(targets)):
                self._copied[member], end = self._copies.tell(), member.offset + member.size
                for at in range(member.offset, end, _PIECE):
                    size = min(_PIECE, end - at)
                    if self._copies.write(source.read(at, size)) < size:
                        raise cut_short(self.shard.path)
        if len(self._copied) < len(targets):
            raise DataError(
                f"{self.shard.path} has links, and gave other members when it was read again for "
                "their targets. Save it to a file, or pack it with tar --hard-dereference."
            )


class _History:
    """Detects a key that reappears with other fields, so its members were not adjacent."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fields: dict[int, frozenset[str]] = {}
        self._shared: dict[frozenset[str], frozenset[str]] = {}

    def admit(self, key: str, field: str) -> None:
        if field not in self._fields.get(hash(key), (field,)):
            raise self._scattered(key)

    def close(self, sample: dict[str, Any]) -> None:
        if not sample:
            return
        fields, key = frozenset(sample), hash(sample[KEY])
        if self._fields.get(key, fields) != fields:
            raise self._scattered(sample[KEY])
        if len(self._fields) < _REMEMBERED_KEYS:
            self._fields[key] = self._shared.setdefault(fields, fields)

    def _scattered(self, key: str) -> DataError:
        return DataError(
            f"{self._path}: the members of sample {key!r} are not adjacent, so it cannot be "
            "streamed. Index the uncompressed file with `shardpipes index`, or pack it again with "
            "tar --sort=name."
        )


class _Forward:
    """Reads a stream at increasing offsets, decompressing it if needed."""

    def __init__(self, stream: BinaryIO, path: str) -> None:
        self._at = 0
        self._stream: Any = stream
        head = self._next(BLOCK)
        self._at, self._stream = 0, _Rewound(head, stream)
        if codec := compression_of(head):
            self._stream = Inflated(self._stream, codec, path)

    def read(self, offset: int, size: int) -> bytes:
        while self._at < offset:
            if not self._next(min(offset - self._at, _PIECE)):
                return b""
        return self._next(size)

    def _next(self, size: int) -> bytes:
        pieces = []
        while size and (piece := self._stream.read(min(size, _PIECE))):
            pieces.append(piece)
            size -= len(piece)
            self._at += len(piece)
        return b"".join(pieces)


class _Rewound(io.BufferedIOBase):
    """A stream with its already consumed first bytes put back."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        if not self._head:
            return self._rest.read(size)
        data, self._head = self._head[:size], self._head[size:]
        return data
