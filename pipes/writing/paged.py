"""`write_paged`, which writes samples as a paged dataset."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal

import xxhash
from tqdm import tqdm

from .._util import ranks
from .._util.validate import check_callable, check_int
from .._util.wording import call_or_command, option
from ..codecs import ImageDecoder, Jpeg, Pixels, Video
from ..errors import DataError, PipeError, UsageError
from ..formats.paged.classes import (
    CLASSES,
    LABEL,
    Names,
    joined_classes,
    pack_classes,
    parse_classes,
)
from .chains import source_of
from .computed import ComputedSource, check_finished
from .encoding import Preparer
from .inference import Inferred, infer, parse_types, read_examples
from .inputs import IndexedSource, Piece, StreamSource
from .shards import SHARD_BYTES, ProgressBar, ShardWriter
from .transaction import Output, Transaction, begin
from .workers import worker_map

_PIECE_BYTES = 2 << 20
_PIECE_SAMPLES = 512  # bounds a piece whose samples are larger than the examples


@dataclass(frozen=True)
class Written:
    """The dataset after a write. While other parts are missing, it is not `finished` and empty.

    `samples` and `shards` count the whole dataset, and `size` is its bytes.

    >>> write_paged([{"x": 1}, {"x": 2}], "written").samples
    2
    """

    finished: bool
    samples: int = 0
    shards: int = 0
    size: int = 0


def write_paged(
    samples: Any,
    out_dir: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    encode: Mapping[str, Callable[[Any], Any]] | None = None,
    types: Mapping[str, str] | None = None,
    workers: int = 0,
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    append: bool = False,
    part: tuple[int, int] | Literal["rank"] | None = None,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Written:
    """Write samples as `*.pages` shards and a manifest.

    The bytes do not depend on workers, parts or interruptions. After any failure, the same call
    continues from the finished shards.

    Args:
        samples: A pipe, a map-style dataset, an iterable of dicts, or a dict of arrays.
        out_dir: A folder or URL.
        fields: Names for the parts of tuple samples.
        encode: A function for each field that should be converted first, such as `Jpeg()`.
        types: Types for fields that a few samples do not reveal: "ragged", "json", "float",
            "bytes" and so on. With "?" at the end, samples may lack the field.
        workers: Processes that read and encode samples, and run a pipe's `map` stages.
        shard_bytes: The size that shards should roughly have.
        overwrite: Replace the dataset, once the new one is whole.
        append: Add to the dataset.
        part: `(index, count)` writes one share of the shards; "rank" takes both numbers from
            torchrun. The part that ends last finishes the dataset.
        executor: Runs one task for each shard, on machines that all reach input and output.
        storage_options: For the storage library, when `out_dir` is a URL.

    >>> import shardpipes as sp
    >>> samples = [{"text": "a", "label": 0}, {"text": "b", "label": 1}]
    >>> sp.write_paged(samples, "letters").samples
    2
    >>> sp.open_dataset("letters")[1]
    {'text': 'b', 'label': 1}
    """
    workers, shard_bytes = check_int("workers", workers, 0), check_int("shard_bytes", shard_bytes)
    prepare, declared, mine = _preparer(fields, encode), parse_types(types), _share(part)
    if overwrite and append:
        raise UsageError(
            f"{option('overwrite', True)} replaces a dataset and {option('append', True)} adds to "
            "it; pass one"
        )
    output = Output(out_dir, storage_options)
    with contextlib.ExitStack() as pools:
        place = None if part is None else (mine.start, mine.step)
        own = [name for name, fn in prepare.encode.items() if not _is_built_in(fn)]
        source = source_of(samples, pools, part=place, workers=workers, decoded=own)
        if executor is not None and (workers or isinstance(source, StreamSource)):
            raise UsageError(
                "an executor takes the place of workers=, and needs samples that can be read by "
                "number: a sequence, arrays or an indexed pipe. Spread other input with part=."
            )
        if source.by_block and not prepare.encode:
            workers = 0  # arrays need only copying, and sending them to workers would double that
        old = output.manifest() if append else None
        if isinstance(source, ComputedSource):
            source.compute_examples(workers)
        examples = read_examples(source, prepare, workers)
        schema = old.schema if old else source.schema
        inferred = infer(examples, source, prepare, declared, schema)
        per_shard = max(1, int(shard_bytes / sum(inferred.stored)))
        if isinstance(source, ComputedSource):
            per_shard = source.shard_size(per_shard)
        fingerprint = _fingerprint(source, inferred, per_shard, append)
        per_piece = _piece_size(source, inferred, workers)
        share = _Share(source.pieces(per_piece, per_shard), per_shard, mine)
        # A part with no shard may run after the write has finished, and must not restart it.
        if (first := next(share.pieces, None)) is None:
            return Written(False)
        classes = _classes(source, inferred, output, appends=old is not None)
        transaction = begin(
            output, fingerprint, classes, overwrite=overwrite, append=append, part=bool(part)
        )
        if transaction is None:
            return _summary(output)

        largest = inferred.stored.index(max(inferred.stored))
        writer = ShardWriter(transaction, inferred.encoder, per_shard, per_piece, largest)
        pieces: Iterator[Piece] = itertools.chain([first], share.pieces)
        try:
            if isinstance(source, ComputedSource):  # it also checks the shards of other parts
                done = transaction.finished_shards(range(sys.maxsize))
                check_finished(transaction, done, per_shard, examples.samples)
                pieces = (piece for piece in pieces if writer.shard_of(piece) not in done)
            _write_shards(writer, source, pieces, mine, workers, executor, inferred.warnings)
        except (OSError, PipeError) as error:
            _raise_unless_committed(transaction, error)
            return _summary(output)
    finished = transaction.commit(share.shards)
    if not finished and mine.step == 1:
        raise PipeError(f"shards are missing from {output}: do all machines see the same folder?")
    return _summary(output) if finished else Written(False)


def _raise_unless_committed(transaction: Transaction, error: Exception) -> None:
    """Re-raise an error, unless another writer of the same input has finished the dataset."""
    if transaction.is_current() and not transaction.is_committed():
        if isinstance(error, OSError | DataError):
            error.add_note(
                f"{transaction.output} keeps its finished shards: repeat the {call_or_command()} "
                "to go on."
            )
        raise error
    transaction.leave()
    if not transaction.is_committed():
        raise transaction.taken_over() from error


def _write_shards(
    writer: ShardWriter,
    source: IndexedSource | StreamSource,
    pieces: Iterator[Piece],
    mine: range,
    workers: int,
    executor: Executor | None,
    warnings: frozenset[str],
) -> None:
    with (
        worker_map(writer.encoder, source, workers) as blocks_of,
        _progress_bar(source.count, writer.per_shard, mine) as bar,
    ):
        progress = ProgressBar(bar)
        progress.warn(warnings)
        pieces = writer.missing(pieces, writer.transaction.finished_shards(mine), progress)
        if executor is None:
            writer.write(blocks_of(pieces), progress)
        else:
            writer.submit(pieces, executor, progress)


class _Share:
    """Selects the pieces of this part's shards. At the end, `shards` is the total count."""

    def __init__(self, pieces: Iterator[Piece], per_shard: int, mine: range) -> None:
        self.shards = 0
        self.pieces = self._select(pieces, per_shard, mine)

    def _select(self, pieces: Iterator[Piece], per_shard: int, mine: range) -> Iterator[Piece]:
        for piece in pieces:
            self.shards = piece.start // per_shard + 1
            if self.shards - 1 in mine:
                yield piece


def _preparer(fields: Sequence[str] | None, encode: Mapping[str, Any] | None) -> Preparer:
    names = None if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
    if names is not None and (not names or len(set(names)) < len(names)):
        raise UsageError(f"fields needs a different name for each part of a sample, not {fields}")
    if not isinstance(encode, Mapping | None):
        raise UsageError('encode maps field names to functions, as in {"image": Jpeg()}')
    return Preparer(
        names, {n: check_callable(f"encode[{n!r}]", fn) for n, fn in (encode or {}).items()}
    )


def _share(part: Any) -> range:
    """Convert `part=` to the range of shard numbers that this call writes."""
    if part == "rank":
        part = ranks.of_job() or ranks.of_environment()
    part = (0, 1) if part is None else part
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise UsageError(f'part must be (index, count) or "rank", not {part!r}')
    index, count = check_int("part's index", part[0], 0), check_int("part's count", part[1])
    if index >= count:
        raise UsageError(f"parts are numbered from 0 to {count - 1}, so there is no part {index}")
    return range(index, sys.maxsize, count)


def _classes(
    source: IndexedSource | StreamSource, inferred: Inferred, output: Output, *, appends: bool
) -> Names:
    """Return the class names that the dataset will have after this write."""
    encoder = inferred.encoder
    labelled = any(field.name == LABEL for field in encoder.schema.fields)
    known = source.classes if labelled and LABEL not in encoder.prepare.encode else None
    new = parse_classes(pack_classes(known or ()))
    old = output.classes() if appends else ()
    if appends and new and not old:
        raise UsageError(
            f"{output} has no class names, so its labels may mean other classes than those of the "
            f"samples to append. Write its names to {CLASSES} there, one on each line."
        )
    if (names := joined_classes([old, new])) is None:
        label = next(n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
        raise UsageError(
            f"label {label} is {old[label]!r} in {output}/{CLASSES}, but {new[label]!r} in the "
            "samples to append. Number their classes as that file does; new classes come last."
        )
    return names


def _piece_size(source: IndexedSource | StreamSource, inferred: Inferred, workers: int) -> int:
    """Choose how many samples to encode at once. This does not affect the bytes written."""
    size = _PIECE_BYTES / sum(inferred.stored)
    fixed = all(field.type == "fixed" for field in inferred.encoder.schema.fields)
    if not (source.by_block and fixed) or inferred.encoder.prepare.encode:
        is_quick = source.is_stored and not inferred.encoder.prepare.encode
        most = 8 * _PIECE_SAMPLES if is_quick else _PIECE_SAMPLES
        size = min(size, most, 8 * _PIECE_BYTES / inferred.memory_size)
        if workers and source.count:
            size = min(size, source.count / (8 * workers))
    group = source.group if isinstance(source, ComputedSource) else 1
    return group * max(1, int(size) // group)


def _fingerprint(
    source: IndexedSource | StreamSource, inferred: Inferred, per_shard: int, append: bool
) -> str:
    """Hash the input and the options, as far as that is possible without reading all samples."""
    # Users' functions have no stable description. The examples' digest shows their effect.
    encoders = sorted(
        (name, repr(fn) if isinstance(fn, Jpeg | Pixels | Video | ImageDecoder) else "")
        for name, fn in inferred.encoder.prepare.encode.items()
    )
    facts = (
        source.count,
        source.fingerprint(),
        "" if isinstance(source, ComputedSource) else inferred.digest,
        inferred.encoder.schema.to_json(),
        encoders,
    )
    return xxhash.xxh3_128_hexdigest(ascii((*facts, per_shard, append)).encode())


@contextlib.contextmanager
def _progress_bar(count: int | None, per_shard: int, mine: range) -> Iterator[Any]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    starts = range(mine.start * per_shard, count or 0, mine.step * per_shard)
    total = count and sum(min(per_shard, count - start) for start in starts)
    with tqdm(total=total, desc="writing", unit=" samples", unit_scale=True) as bar:
        yield bar.update


def _summary(output: Output) -> Written:
    manifest = output.manifest()
    entries = list(manifest.entries.values()) if manifest else []
    samples, size = sum(entry.count for entry in entries), sum(entry.size for entry in entries)
    return Written(manifest is not None, samples, len(entries), size)


def _is_built_in(encoder: Any) -> bool:
    return type(encoder).__module__.startswith("shardpipes.")
