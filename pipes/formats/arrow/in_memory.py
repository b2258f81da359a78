"""Tables that a program already holds: Arrow tables and DataFrames.

Nothing here imports those libraries before it is given one of their objects.
"""

from __future__ import annotations

from typing import Any

import numpy as np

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
    """Make a dataset of the rows of an Arrow table or a DataFrame. None for anything else."""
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
