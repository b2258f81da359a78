"""Opens token files as a dataset of documents if those are marked, and else of single tokens."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._util.arrays import Bytes, Ints, Keys, place, starts_of
from ..._util.validate import check_int
from ..._util.wording import option
from ...core.columns import ArrayColumn, BlobColumn
from ...core.dataset import Dataset
from ...core.field import FieldSpec
from ...errors import DataError, UsageError
from ...storage import Files, Shard, Spans
from ...storage.shard import map_shards, open_file
from ..npy import header
from ..npy.header import StoredArray
from ..token_headers import LLMC_BYTES, LLMC_MAGIC, llmc_dtype, refuse_header
from . import markers, megatron

_FIELD = "input_ids"


def open_tokens(
    shards: Sequence[Shard],
    *,
    dtype: Any = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> Dataset:
    """Read the headers of token files, which must all be of one kind and one type."""
    given = header.bare_dtype(dtype)
    found = list(map_shards(partial(_describe, given), shards))
    dtype = found[0].dtype if given is None else given
    for shard, each in zip(shards, found, strict=True):
        if each.dtype != dtype or type(each) is not type(found[0]):
            raise DataError(
                f"{shard.path} holds {_kind(each)}, but {shards[0].path} is read as "
                f"{_kind(found[0], dtype)}. List files of one kind, leave {option('dtype')} out "
                "where a header or an index gives it, and join other kinds with concat()."
            )
    if dtype.kind not in "iu":
        raise DataError(f"{shards[0].path} is read as {dtype}, but tokens are integers")
    arrays = [each for each in found if isinstance(each, StoredArray)]
    indexes = [each for each in found if isinstance(each, megatron.MegatronIndex)]
    marks = [(n, t) for n, t in (("bos_id", bos_id), ("eos_id", eos_id)) if t is not None]
    if len(marks) + bool(indexes) > 1:
        raise UsageError("documents are marked by one of bos_id=, eos_id= and an .idx file")
    locate: megatron.Documents | markers.MarkedDocuments
    if indexes:
        locate = megatron.Documents(shards, indexes)
    elif marks:
        locate = markers.MarkedDocuments(
            shards, arrays, check_int(*marks[0], 0), eos_id is not None
        )
    else:
        starts = starts_of([array.shape[0] for array in arrays])
        offsets = np.array([array.offset for array in arrays])
        tokens = partial(_locate_tokens, Files(shards), starts, offsets, dtype.itemsize)
        column = ArrayColumn(FieldSpec(dtype, ()), tokens, in_order=True)
        return Dataset(shards, starts, {_FIELD: column})
    documents = _DocumentColumn(
        _FIELD, locate, partial(_copy, dtype), FieldSpec(dtype, ragged=True)
    )
    return Dataset(shards, locate.starts, {_FIELD: documents})


def _describe(dtype: np.dtype[Any] | None, shard: Shard) -> megatron.MegatronIndex | StoredArray:
    if index := megatron.index_of(shard):
        return megatron.read_index(index, shard)
    file = open_file(shard)
    head = file.read(0, min(file.size, 16)).tobytes()
    if LLMC_MAGIC.match(head):
        return header.read_bare(file, llmc_dtype(file), (), LLMC_BYTES)
    if head.startswith(header.MAGIC):
        array = header.read_npy(file, 0, file.size, file.path)
        if len(array.shape) != 1:
            raise DataError(f"{file.path} has the shape {array.shape}; use read_npy() for rows")
        return array
    refuse_header(file.path, head)
    if dtype is None:
        raise UsageError(
            f"{shard.path} has no header, and no .idx file beside it. Name the type of its tokens, "
            "as in dtype='uint16', or list only the token files, with a pattern."
        )
    return header.read_bare(file, dtype, (), 0)


def _kind(found: megatron.MegatronIndex | StoredArray, dtype: np.dtype[Any] | None = None) -> str:
    index = "without" if isinstance(found, StoredArray) else "with"
    return f"{found.dtype if dtype is None else dtype} {index} an index"


def _locate_tokens(
    files: Files, starts: Ints, offsets: Ints, itemsize: int, ids: Ints, keys: Keys
) -> Spans:
    file, number = place(starts, ids)
    return Spans(files, file, offsets[file] + number * itemsize, np.full(len(ids), itemsize))


def _copy(dtype: np.dtype[Any], data: Bytes) -> NDArray[Any]:
    return data.view(dtype).astype(dtype.newbyteorder("="))


class _DocumentColumn(BlobColumn):
    def lengths(self, ids: Ints) -> Ints:
        documents = self.locate if isinstance(self.locate, megatron.Documents) else None
        if documents and len(ids) and (lengths := documents.lengths_of_run(ids)) is not None:
            return lengths
        return self.locate(ids).size // np.dtype(self.spec.dtype).itemsize

    def view(self, data: Bytes) -> Any:
        return data.view(self.spec.dtype)
