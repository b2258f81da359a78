"""Any indexed format as a map-style dataset."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np
import torch
from numpy.typing import NDArray

from ._util.arrays import Ints
from ._util.randomness import derive, scramble
from .core.dataset import Column, Dataset, Streamed
from .core.field import classes_in
from .core.lazy import MISSING
from .core.view import fields_to_open, view
from .core.window import Window
from .errors import UsageError
from .formats.format import Format
from .formats.registry import find_sources, open_any

Sample = dict[str, Any]

_TAKE = 1024


def open_dataset(
    source: Any,
    *,
    format: Format | str | None = None,
    fields: Sequence[str] | None = None,
    window: Window | None = None,
    index_field: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    access: str | None = None,
    **options: Any,
) -> MapDataset:
    """Open files of any indexed format for access by index.

    Args:
        source: Whatever `list_shards` takes.
        format: A format or its name. By default it is detected from the first file.
        fields: Read only these fields.
        window: Make runs of consecutive samples the items.
        index_field: Add each sample's position in the dataset under this name.
        storage_options: Settings and credentials for remote storage.
        cache_dir: Where remote and unpacked data is kept on this machine.
        cache_bytes: How much of it is kept.
        access: "map" or "read", as in `list_shards`.
        **options: Those of the format's reader, such as `patch` or `allow_pickle`.

    >>> import numpy as np, shardpipes as sp
    >>> np.savez("points.npz", x=np.ones((100, 3)), label=np.arange(100))
    >>> dataset = sp.open_dataset("points.npz", fields=["label"])
    >>> len(dataset), dataset[-1]
    (100, {'label': 99})
    """
    shards = find_sources(
        source,
        storage_options=storage_options,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
        access=access,
    )
    dataset = open_any(
        shards, format, fields=fields_to_open(fields, window), window=window, **options
    )
    if isinstance(dataset, Streamed):
        raise UsageError(f"open_dataset needs access by index, and cannot stream: {dataset.why}")
    return MapDataset(view(dataset, fields, index_field, window))


class MapDataset(torch.utils.data.Dataset[Sample]):
    """Samples by index, as plain dicts.

    An int gives one sample. A slice, a boolean mask or an array of ints gives a list of them,
    nested as the array is. Negative indexes count from the end. `open_dataset` makes one.

    Args:
        dataset: The samples, as their format opened them.

    >>> import numpy as np, shardpipes as sp
    >>> sp.write_npy("squares.npy", np.arange(10) ** 2)
    >>> dataset = sp.open_dataset("squares.npy")
    >>> dataset[[3, -1]], dataset.fields, dataset.size
    ([{'data': 9}, {'data': 81}], ('data',), 10)
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._length = dataset, len(dataset)
        # A subclass of `Dataset` reads several fields in one step.
        self._reads_singly = not dataset.is_random and type(dataset).take is Dataset.take

    def __len__(self) -> int:
        return self._length

    def _identity_key(self) -> int:
        """Return the hash by which a checkpoint of `from_iterable(self)` identifies the data."""
        return derive(self._dataset.identity, *self.fields)

    @property
    def _columns(self) -> dict[str, Column]:
        """The columns, from which stages after `from_iterable(self)` read single fields."""
        return self._dataset.columns

    @property
    def size(self) -> int:
        """The number of samples, as of a numpy array."""
        return len(self)

    @property
    def nbytes(self) -> int:
        """The bytes of the stored files."""
        return self._dataset.nbytes

    @property
    def fields(self) -> tuple[str, ...]:
        """The names of the fields."""
        return tuple(self._dataset.columns)

    @property
    def classes(self) -> list[str] | None:
        """The names of labels 0, 1, 2..., if the files hold them."""
        return classes_in(column.spec for column in self._dataset.columns.values())

    @overload
    def __getitem__(self, index: slice | Sequence[Any] | NDArray[Any] | torch.Tensor) -> Any: ...
    @overload
    def __getitem__(self, index: SupportsIndex) -> Sample: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is int and 0 <= index < self._length and self._reads_singly:
            columns = self._dataset.columns.items()
            return {
                name: v for name, column in columns if (v := column.value(index)) is not MISSING
            }
        return self._nest(self._ids(index))

    def __getitems__(self, indexes: Sequence[int]) -> list[Sample]:
        """The samples of one batch of a DataLoader, read together."""
        samples: list[Sample] = self[list(indexes)]
        return samples

    def __iter__(self) -> Iterator[Sample]:
        for start in range(0, len(self), _TAKE):
            yield from self._read(np.arange(start, min(start + _TAKE, len(self))))

    def __repr__(self) -> str:
        first, *others = self._dataset.shards
        files = first.path + (f" and {len(others)} more" if others else "")
        return f"<{len(self)} samples of {', '.join(self.fields)} in {files}>"

    def _ids(self, index: Any) -> Ints:
        count = len(self)
        if isinstance(index, slice):
            chosen = range(count)[index]
            return np.arange(chosen.start, chosen.stop, chosen.step)
        if isinstance(index, tuple):
            raise TypeError(f"a dataset has one axis; for several samples, use {list(index)!r:.80}")
        if type(index) is int and not -count <= index < count:  # it may not fit 64 bits
            raise IndexError(f"index {index} is out of range for {count} samples")
        ids = np.asarray(index.cpu() if isinstance(index, torch.Tensor) else index)
        if ids.dtype == bool and ids.ndim:
            if ids.shape != (count,):
                raise IndexError(f"a mask of shape {ids.shape} does not fit {count} samples")
            return np.flatnonzero(ids)
        if ids.dtype.kind not in "iu" and ids.size:
            raise TypeError(
                f"index with an int, a slice, an array of ints or a mask, not {index!r:.80}"
            )
        if (outside := (ids < -count) | (ids >= count)).any():
            raise IndexError(f"index {ids[outside][0]} is out of range for {count} samples")
        ids = ids.astype(np.int64)
        return np.where(ids < 0, ids + count, ids)

    def _nest(self, ids: Ints) -> Any:
        if ids.ndim > 1:
            return [self._nest(row) for row in ids]
        samples = list(self._read(ids.reshape(-1))) if ids.size else []
        return samples if ids.ndim else samples[0]

    def _read(self, ids: Ints) -> Iterator[Sample]:
        # Like a torchvision transform, a patch draws on torch's generator, which a DataLoader
        # seeds anew for each worker and epoch.
        key = int(torch.randint(1 << 62, ())) if self._dataset.is_random else 0
        samples = self._dataset.take(ids, scramble(np.arange(len(ids)), key))
        if len(ids) > 1:
            samples.prefetch()
        return iter(samples)
