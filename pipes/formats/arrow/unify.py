"""Finds one schema for files that differ harmlessly, as when several libraries wrote them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..._util.wording import option
from ...core.field import FieldSpec
from ...errors import DataError
from .schema import Feature, is_list, spec_of, storage_type

_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}

Described = Mapping[str, tuple[pa.DataType, Feature]]
"""The type and the feature of each column of one file."""


@dataclass(frozen=True)
class CommonColumn:
    type: pa.DataType
    spec: FieldSpec
    cast: bool
    """Whether some file lacks the column or stores it in another type."""
    has_nulls: bool
    """Whether the column is known to hold a null. Only columns of a fixed size are searched."""


def check_one_table(files: Mapping[str, Described]) -> None:
    """Raise unless one file has all columns, as it does if they were added over time."""
    names = {path: {n for n in f if not n.startswith("__index_")} for path, f in files.items()}
    widest = max(names, key=lambda path: len(names[path]))
    for path, own in names.items():
        if extra := own - names[widest]:
            raise DataError(
                f"{path} has the column {min(extra)!r}, and {widest} has "
                f"{min(names[widest] - own)!r} instead. List the files of one table only, or name "
                f"the columns to read with {option('fields')}."
            )


def common_column(name: str, files: Mapping[str, Described], has_nulls: bool) -> CommonColumn:
    """Find the type that holds a column's values from all files, which are given by path."""
    found = {path: columns[name] for path, columns in files.items() if name in columns}
    types = {path: _comparable(type) for path, (type, _) in found.items()}
    first, type = next(iter(types.items()))
    cast = len(found) < len(files) or any(other != type for other in types.values())
    for path, other in types.items() if cast else ():
        try:
            type = _unified(type, other)
        except (pa.ArrowException, TypeError):
            raise DataError(
                f"{path} differs from {first}: the column {name!r} is {other} there, not {type}. "
                + _fix()
            ) from None
    # A file that another library rewrote has lost its features, so use those of the other files.
    bare = spec_of(type, {})
    specs = {path: spec for path, (_, f) in found.items() if (spec := spec_of(type, f)) != bare}
    first, spec = next(iter(specs.items()), (first, bare))
    for path, other_spec in specs.items():
        if other_spec != spec:
            what = "classes" if other_spec.classes != spec.classes else "shapes or media"
            raise DataError(
                f"{path} differs from {first}: the column {name!r} has other {what}. {_fix()}"
            )
    has_gaps = len(found) < len(files) or pa.null() in types.values()
    return CommonColumn(type, spec, cast, has_gaps or has_nulls)


def _comparable(type: pa.DataType) -> pa.DataType:
    """Widen a dictionary's indexes: pandas gives each file the narrowest that hold them."""
    if pa.types.is_dictionary(type):
        return pa.dictionary(pa.int32(), type.value_type)
    return storage_type(type)


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    types = [decoded(first), decoded(second)]
    schemas = [pa.schema({"column": type}) for type in types]
    common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
    if not {path for type in types for path in _text_paths(type)} <= set(_text_paths(common)):
        raise TypeError("pyarrow would turn text into bytes")
    return common


def decoded(type: pa.DataType) -> pa.DataType:
    """Replace dictionaries and views, which pyarrow does not unify with plain values."""
    if pa.types.is_dictionary(type):
        return decoded(type.value_type)
    if is_list(type):
        inner = decoded(type.value_type)
        if pa.types.is_large_list(type):
            return pa.large_list(inner)
        return pa.list_(inner, getattr(type, "list_size", -1))
    if pa.types.is_struct(type):
        return pa.struct({field.name: decoded(field.type) for field in type})
    return type if isinstance(type, pa.BaseExtensionType) else _WITHOUT_VIEWS.get(type, type)


def _text_paths(type: pa.DataType, path: Sequence[str] = ()) -> Iterator[Sequence[str]]:
    if type in (pa.string(), pa.large_string()):
        yield path
    for field in map(type.field, range(type.num_fields)):
        yield from _text_paths(field.type, (*path, "" if is_list(type) else field.name))


def as_type(array: pa.Array, type: pa.DataType) -> pa.Array:
    """Cast an array to its column's common type. pyarrow raises if that would change a value."""
    if array.type == pa.null():
        return pa.nulls(len(array), type)
    array = array if storage_type(array.type) == array.type else array.storage
    if pa.types.is_dictionary(array.type):
        array = array.cast(pa.dictionary(array.type.index_type, decoded(array.type)))
    return array.cast(type)


def _fix() -> str:
    return (
        f"Leave it out with {option('fields')}, or read the files with a pipe each and join those "
        "with concat."
    )
