"""Keys for users' values and functions, the same in every process and on every machine.

Checkpoints store them, so they must never change. Large values are sampled at even steps.
"""

import contextlib
import dataclasses
import dis
import enum
import functools
import inspect
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils import data

from .randomness import derive
from .threads import serial_torch

_PROBES = 1024  # of one value; its parts share them
_FEWEST_PROBES = 4
_KEYS = 64  # dicts and sets of up to this many always count whole
_RUN = 64  # an array's values for each probe
_DEPTH = 6
_CONTAINERS = (data.Subset, data.ConcatDataset, data.TensorDataset, data.StackDataset)
# These differ between the ranks and the runs of one job.
_INCIDENTAL = re.compile(
    r"(^|_)(rank|world|devices?|workers?|threads?|token|key|secret|password|verbose|dir|root)($|_)"
)


class Detail(NamedTuple):
    """A key for something that a stage's output depends on."""

    key: int
    certain: bool = True
    """Whether another key proves that the output differs. Else it may be harmless."""


def digest(value: Any, objects: bool = False, probes: int = _PROBES, depth: int = _DEPTH) -> int:
    """A key for plain data. Other objects count by type or, with `objects`, by attributes too."""
    try:
        return _digest(value, objects, probes, depth)
    except Exception:  # an odd value, such as a sparse tensor, must not stop a chain from running
        return derive(type(value).__name__)


def _digest(value: Any, objects: bool, probes: int, depth: int) -> int:
    def of_parts(parts: Iterable[Any]) -> list[int]:
        chosen = list(parts) if depth else []
        each = max(_FEWEST_PROBES, probes // max(1, len(chosen)))
        return [digest(part, objects, each, depth - 1) for part in chosen]

    if isinstance(value, str | os.PathLike):  # a file may lie in another folder next time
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
    if objects or isinstance(value, _CONTAINERS):
        return derive(name, *of_parts([_held(value)]))
    return derive(name)


def digest_whole(array: np.ndarray[Any, Any]) -> int:
    """A key for every value of an array of numbers."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).view(np.uint8).data)


def details_of(fn: Any) -> dict[str, Detail]:
    """What sets a function apart from others of its name: its arguments, and what it holds."""
    # A partial may be given a cache or a log, which it fills as it runs.
    fillable = (list, dict, set) if isinstance(fn, functools.partial) else ()
    given = {n: Detail(digest(v), not isinstance(v, fillable)) for n, v in _arguments(fn).items()}
    return {**given, "the values that it holds": Detail(digest(fn, objects=True), certain=False)}


def _runs(array: Any, probes: int) -> Iterator[int]:
    """Keys for up to 16 runs of an array's values, so that a mapped one is read in few places."""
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
    """The arguments given to a partial, or to a frozen dataclass, by name."""
    if isinstance(fn, functools.partial):
        names: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            names = list(inspect.signature(fn.func).parameters)
        names += [f"argument {number + 1}" for number in range(len(names), len(fn.args))]
        return _essential({**dict(zip(names, fn.args, strict=False)), **fn.keywords})
    if dataclasses.is_dataclass(fn) and type(fn).__dataclass_params__.frozen:  # type: ignore[union-attr]
        return _essential({f.name: getattr(fn, f.name, None) for f in dataclasses.fields(fn)})
    return {}


def _held(value: Any) -> dict[str, Any]:
    """The variables that a function has captured, or the public attributes of an object.

    Those that it assigns as it runs, such as a counter or a lazily opened file, are left out.
    """
    entries = ["__call__", "forward", "__len__", "__getitem__", "__getitems__", "__iter__"]
    if inspect.ismethod(value):
        entries, value = [value.__name__], value.__self__
    if inspect.isfunction(value):
        held = {"defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                held[name] = cell.cell_contents
        state = _assigned(value.__code__, "STORE_DEREF")
        return _essential({name: part for name, part in held.items() if name not in state})
    if inspect.ismodule(value) or inspect.isclass(value):
        return {}
    attributes = getattr(value, "__dict__", {})
    cls: type = type(value)
    state = _assigned_by_methods(cls, *entries) if attributes else set()
    public = {n: v for n, v in attributes.items() if n[:1] != "_" and n not in state}
    # Hugging Face datasets keep a hash of their content in `_fingerprint`.
    return _essential(public | {n: v for n, v in attributes.items() if n == "_fingerprint"})


@functools.lru_cache(256)
def _assigned_by_methods(cls: type, *entries: str) -> set[str]:
    """The attributes that these methods assign, or the methods and properties that they name."""
    names, assigned = list(entries), set()
    for name in names:
        for base in cls.__mro__:
            member = vars(base).get(name)
            if isinstance(member, functools.cached_property):
                assigned.add(name)
            elif inspect.isfunction(method := getattr(member, "fget", member)):
                assigned |= _assigned(method.__code__, "STORE_ATTR")
                names += {*method.__code__.co_names} - {*names, "__init__"}
    return assigned


def _assigned(code: CodeType, operation: str) -> set[str]:
    return {step.argval for step in dis.get_instructions(code) if step.opname == operation}


def _essential(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if not _INCIDENTAL.search(name)}
