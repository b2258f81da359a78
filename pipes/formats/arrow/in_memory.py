"""Tables that a program already holds: Arrow tables, DataFrames and `datasets.Dataset`s.

Nothing here imports those libraries before it is given one of their objects.
"""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from ..._util.digest import digest
from ..._util.validate import is_a
from ...core.collate import has_tensor_type
from ...core.dataset import Column, Dataset
from ...core.field import UNKNOWN, FieldSpec
from ...errors import UsageError
from ..files.columns import ValueColumn

_PROBES = 64


class _TableRows(Dataset):
    def describe(self, sample: int) -> str:
        return f"row {sample}"


def rows_of_table(table: Any) -> Dataset | None:
    """The rows of an Arrow table or a DataFrame. None for anything else."""
    table = table.table if is_a(table, "datasets.table", "Table") else table
    if is_a(table, "pandas", "DataFrame"):
        named = [name for name in table.index.names if name is not None and name not in table]
        table = table.reset_index(named) if named else table
        names, columns = list(table.columns), {n: _series(s) for n, s in table.items()}
    elif is_a(table, "pyarrow", "Table") or is_a(table, "pyarrow", "RecordBatch"):
        from .reader import table_columns

        names, columns = table.column_names, table_columns(table)
    else:
        return None
    if len(columns) < len(names):
        raise UsageError(f"the table has columns of the same name among {names}; rename them")
    ids = np.arange(0, len(table), max(1, len(table) // _PROBES))
    rows = [digest(list(c.take(ids, ids.astype(np.uint64)))) for c in columns.values()]
    size = max(1, getattr(table, "nbytes", 0))
    return _TableRows([], np.array([0, len(table)]), columns, size, digest(rows), block=1)


def _series(series: Any) -> Column:
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    numeric = isinstance(dtype, np.dtype) and has_tensor_type(dtype)
    if numeric and (dtype is series.dtype or not series.hasnans):  # NaN is a float, but NA is not
        return ValueColumn(series.to_numpy(dtype), FieldSpec(dtype, ()))
    return ValueColumn(
        [None if na else v for v, na in zip(series, series.isna(), strict=True)],
        FieldSpec(ragged=True) if series.hasnans else UNKNOWN,
    )


def _features(dataset: Any) -> dict[str, Any]:
    """Get the features of a `datasets` dataset or stream. A stream may not know them."""
    known = is_a(dataset, "datasets", "Dataset") or is_a(dataset, "datasets", "IterableDataset")
    return dict(dataset.features or {}) if known else {}


def _transforms(dataset: Any) -> bool:
    return is_a(dataset, "datasets", "Dataset") and dataset.format["type"] == "custom"


def label_names(dataset: Any) -> Sequence[str] | None:
    """The names of a `datasets.Dataset`'s labels, unless a transform may number them anew."""
    return None if _transforms(dataset) else getattr(_features(dataset).get("label"), "names", None)


def with_own_bytes(dataset: Any, *, decoded: Collection[str] | None = None) -> Any:
    """A `datasets` dataset whose PIL images still know their files. Others are left as they are.

    With `decoded`, audio, video and undecoded images come as bytes, but for the fields named there.
    """
    if not (features := _features(dataset)):
        return dataset
    raw = decoded is not None and not _transforms(dataset)
    for name, feature in features.items():
        kind = type(feature).__name__
        if "decode_example" in getattr(feature, "__dict__", ()):  # this is such a view already
            continue
        if kind == "Image" and feature.decode:
            decode = partial(_open_image, feature)
        elif kind in ("Image", "Audio", "Video") and raw and name not in (decoded or ()):
            if not (feature.decode or is_a(dataset, "datasets", "Dataset")):
                continue  # a stream's paths may be URLs
            decode = partial(_file_bytes)
        else:
            continue
        features[name] = copy.copy(feature)
        vars(features[name]).update(decode=True, decode_example=decode)
    # The copy shares the rows, their order and their format. `cast_column` would cast the rows.
    view = object.__new__(type(dataset))  # `copy` would give a stream the very same __dict__
    vars(view).update(vars(dataset))
    view._info = copy.copy(dataset.info)
    view._info.features = type(dataset.features)(features)
    return view


def _file_bytes(value: dict[str, Any], **_: Any) -> bytes:
    return Path(value["path"]).read_bytes() if value["bytes"] is None else bytes(value["bytes"])


def _open_image(feature: Any, value: Any, **options: Any) -> Any:
    """Open an image as `feature` would, without loading it: that would drop its file."""
    with contextlib.suppress(OSError, TypeError, ValueError):  # `feature` may know what to do
        data = _file_bytes(value)
        probe = Image.open(io.BytesIO(data))  # reading a PNG's EXIF loads it
        upright = probe.getexif().get(ExifTags.Base.Orientation, 1) == 1
        if upright and feature.mode in (None, probe.mode):
            image = Image.open(io.BytesIO(data))
            image.filename = value["path"] if value["bytes"] is None else ""
            return image
    return feature.decode_example(value, **options)
