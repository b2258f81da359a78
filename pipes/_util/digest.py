"""Hashes of users' values and functions, the same in every process and on every machine.

Checkpoints store them, so they must never change. Large values are sampled at even steps.
"""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils import data

from .parts import PART
from .randomness import derive
from .threads import serial_torch

_PROBES = 1024  # samples taken of one value, divided among its parts
_FEWEST_PROBES = 4
_KEYS = 64  # dicts and sets up to this size are always hashed whole
_RUN = 64  # array values hashed per probe
_DEPTH = 6
_ROWS = 64  # rows sampled from an attribute of a dataset
_CONTAINERS = (data.Subset, data.ConcatDataset, data.TensorDataset, data.StackDataset)
# Names of values that differ between the ranks or runs of one job, and so are not hashed.
_INCIDENTAL = re.compile(
    r"(^|_)(rank|world|devices?|workers?|threads?|token|key|secret|password|verbose|dir|root)($|_)"
)


def digest(value: Any, probes: int = _PROBES, depth: int = _DEPTH) -> int:
    """Hash plain data. For other objects, hash only the name of their type."""
    try:
        return _digest(value, probes, depth)
    except Exception:  # an odd value, such as a sparse tensor, must not stop a chain from running
        return derive(type(value).__name__)


def _digest(value: Any, probes: int, depth: int) -> int:
    def of_parts(parts: Iterable[Any]) -> list[int]:
        chosen = list(parts) if depth else []
        each = max(_FEWEST_PROBES, probes // max(1, len(chosen)))
        return [digest(part, each, depth - 1) for part in chosen]

    if isinstance(value, str | os.PathLike):  # a file may be in another folder next time
        return derive(str(value).rpartition("/")[2])
    if isinstance(value, np.generic):
        return derive(repr(value.item()))
    if isinstance(value, int | float | range | enum.Enum | np.dtype | torch.dtype | None):
        return derive(repr(value))
    if isinstance(value, bytes):
        return derive(len(value), value[:: max(1, len(value) // probes)].hex())
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return derive(*of_parts(value.flat[:: max(1, value.size // probes)].tolist()))
    if isinstance(value, np.ndarray | torch.Tensor):
        return derive(str(tuple(value.shape)), *_runs(value, probes))
    if isinstance(value, list | tuple):
        return derive(len(value), *of_parts(value[:: max(1, len(value) // probes)]))
    if isinstance(value, set | frozenset | dict):  # a sum, since a set's order differs by process
        parts = value.items() if isinstance(value, dict) else value
        return derive(len(value), sum(of_parts(parts)) if len(value) <= max(_KEYS, probes) else 0)
    if (identity := getattr(type(value), "_identity_key", None)) is not None:
        return int(identity(value))
    if isinstance(value, functools.partial):
        return derive(*of_parts([value.func, _arguments(value)]))
    name = value.__name__ if inspect.isroutine(value) else type(value).__name__
    if isinstance(value, _CONTAINERS):
        public = {n: part for n, part in vars(value).items() if not n.startswith("_")}
        return derive(name, *of_parts([_essential(public)]))
    return derive(name)


def digest_whole(array: np.ndarray[Any, Any], dtype: type[np.generic] | None = None) -> int:
    """Hash all values of an array of numbers, after converting them to `dtype`."""
    found, values = xxhash.xxh3_64(), array.reshape(-1)
    for start in range(0, len(values), PART):
        found.update(np.ascontiguousarray(values[start : start + PART], dtype).view(np.uint8).data)
    return found.intdigest()


def details_of_plan(plan: Any) -> dict[str, int]:
    """Hash all the arrays of a stage or sampler that was planned while the chain was built."""
    values = sorted(getattr(plan, "__dict__", {}).items())
    arrays = ((n, a) for n, a in values if type(a) is np.ndarray and not a.dtype.hasobject)
    # Checkpoints hold the digest of a bucket's members as int64.
    digests = (
        digest_whole(a, np.int64 if n == "members" and a.dtype.kind in "iu" else None)
        for n, a in arrays
    )
    return {"the samples that it chooses": derive(*digests)}


def details_of(functions: Iterable[Any], chooses: bool) -> dict[str, int]:
    """Hash the arguments that distinguish each function from others of the same name.

    If `chooses`, the functions decide which items exist. Then the numbers and strings that they
    capture are hashed too, and so are a partial's lists, dicts and sets, which are otherwise
    assumed to be caches.
    """
    return {
        name + (f" (function {number + 1})" if number else ""): digest(value)
        for number, fn in enumerate(functions)
        for name, value in _settings(fn, chooses).items()
    }


def _settings(fn: Any, chooses: bool) -> dict[str, Any]:
    values = _arguments(fn)
    if chooses:
        values |= {n: v for n, v in _held(fn).items() if isinstance(v, int | float | str | tuple)}
    elif isinstance(fn, functools.partial):
        values = {n: v for n, v in values.items() if not isinstance(v, list | dict | set)}
    return values


def details_of_dataset(dataset: Any) -> dict[str, int]:
    """Hash the attributes that have a value for each item, such as a list of file names."""
    if isinstance(dataset, data.Subset | data.ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, data.Subset) else dataset.datasets
        return {
            f"{name} of part {number + 1}": key
            for number, part in enumerate(parts)
            for name, key in details_of_dataset(part).items()
        }
    count = len(dataset) if isinstance(dataset, Sized) else 0
    samples = {
        name: _sample(value, count) for name, value in getattr(dataset, "__dict__", {}).items()
    }
    return {f"its {name!r}": digest(sample) for name, sample in samples.items() if sample}


def _sample(values: Any, count: int) -> list[Any]:
    """Sample `values` if there are `count` of them. Skip them if any is None, as in a cache."""
    rows = range(0, count, max(1, count // _ROWS))
    if hasattr(values, "iloc") and len(values) == count:  # pandas
        return list(values.iloc[list(rows)].to_numpy())
    if hasattr(values, "num_rows") and len(values) == count:  # Arrow, as in Hugging Face datasets
        return [values.slice(row, 1).to_pylist() for row in rows[:: _ROWS // 4]]
    if not isinstance(values, list | tuple | np.ndarray | torch.Tensor):
        return []
    if not getattr(values, "ndim", 1) or len(values) != count:
        return []
    sample = [values[row] for row in rows]
    return [] if any(value is None for value in sample) else sample


def _runs(array: Any, probes: int) -> Iterator[int]:
    """Hash up to 16 slices of an array, so that little of a memory-mapped array is read."""
    size, runs = math.prod(array.shape), min(16, probes // _FEWEST_PROBES)
    length = _RUN * probes // runs
    for start in range(0, size, max(length, size // runs)):
        if isinstance(array, np.ndarray):
            yield xxhash.xxh3_64_intdigest(array.flat[start : start + length].tobytes())
        elif array.is_cpu:
            with serial_torch():
                run = array.detach().reshape(-1)[start : start + length].contiguous()
            yield xxhash.xxh3_64_intdigest(run.view(torch.uint8).numpy().tobytes())


def _arguments(fn: Any) -> dict[str, Any]:
    """Get the arguments given to a partial, or to a frozen dataclass, by name."""
    if isinstance(fn, functools.partial):
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            names = list(inspect.signature(fn.func).parameters)
        names += [f"argument {number + 1}" for number in range(len(names), len(fn.args))]
        return _essential({**dict(zip(names, fn.args, strict=False)), **fn.keywords})
    if dataclasses.is_dataclass(fn) and type(fn).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return _essential({f.name: getattr(fn, f.name, None) for f in dataclasses.fields(fn)})
    return {}


def _held(fn: Any) -> dict[str, Any]:
    """Get the variables that a function has captured, or the attributes of an object."""
    if not inspect.isfunction(fn):
        attributes = getattr(getattr(fn, "__self__", fn), "__dict__", {})
        return _essential({n: value for n, value in attributes.items() if not n.startswith("_")})
    held = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            held[name] = cell.cell_contents
    return _essential(held)


def _essential(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if not _INCIDENTAL.search(name)}
