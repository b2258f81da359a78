"""Hashes everything that a chain's samples depend on: files, code, and values held by code.

Unlike a checkpoint's fingerprint, the hashes may change between releases. A needless change only
costs time, and a missed one would serve stale samples.

Unlike a checkpoint's fingerprint, they may change between releases. A needless change only costs
time, and a missed one would serve stale samples.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import marshal
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from .._util import ranks
from .._util.threads import serial_torch
from ..core.dataset import Dataset
from ..epochs.runner import Runner
from ..formats.files.columns import FileSet
from ..stages.measures import stamp_of_files
from ..stages.node import Node
from ..stages.sources import Items, Read

Hashes = dict[str, str]
"""A hash for each value, by a path such as "map.model.training"."""
Parts = Iterable[tuple[str, Any]]

_NAMED_DEPTH = 5  # deeper values count towards the path above them
_NAMED_KEYS = 32
_WHOLE_BYTES = 256 << 20  # the most bytes hashed of one array; a larger one is sampled
_RUN_BYTES = 1 << 20
_ITEMS = 1024
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_RANK = re.compile(r"(\w+_)?rank", re.IGNORECASE)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def hashes_of(chain: Node, *, functions: bool) -> Hashes:
    """Hash the inputs of a chain. Without `functions`, leave out what its stages call."""
    hashes: dict[str, xxhash.xxh3_64] = {}
    seen: dict[int, Any] = {}  # holds the values, so that no id is used twice
    waiting: list[tuple[str, int, Any]] = [("", _NAMED_DEPTH, chain)]
    while waiting:
        path, depth, value = waiting.pop()
        digest = hashes.setdefault(path, xxhash.xxh3_64())
        if not isinstance(value, str | bytes | int | float | tuple | None):
            if id(value) in seen:
                continue
            seen[id(value)] = value
        content, parts = _content(value, functions)
        for data in content:
            digest.update(ascii(data).encode() if isinstance(data, str) else data)
        for name, part in reversed(list(parts)):
            digest.update(ascii(name).encode())
            if _is_own_rank(name, part):
                continue
            # The stages of a chain do not count as depth.
            inner = depth - (not isinstance(part, Node))
            waiting.append((f"{path}.{name}", inner, part) if name and depth else (path, 0, part))
    return {path: digest.hexdigest() for path, digest in hashes.items()}


def _is_own_rank(name: str, value: Any) -> bool:
    if type(value) is not int or not _RANK.fullmatch(name):
        return False
    return value in (ranks.own()[0], int(os.environ.get("LOCAL_RANK") or 0))


def _content(value: Any, functions: bool) -> tuple[Iterable[Any], Parts]:
    """Return a value's own texts and bytes to hash, and its children as (name, value) pairs."""
    kind = type(value).__qualname__
    match value:
        case torch.device():
            return ["device"], ()
        case str():
            return ["device" if _DEVICE.fullmatch(value) else value], ()
        case bytes() | bytearray():
            return [value], ()
        case int() | float() | complex() | None:
            return [repr(value)], ()
        case np.ndarray() if value.dtype.hasobject:
            return [str(value.shape)], _unnamed([value.ravel().tolist()])
        case np.ndarray() | torch.Tensor():
            return _of_array(value), ()
        case list() | tuple():
            return [kind], _of_items(value)
        case set() | frozenset():
            return [kind], _of_items(sorted(value, key=repr))
        case dict() if len(value) <= _NAMED_KEYS and all(type(key) is str for key in value):
            return [kind], value.items()
        case dict():
            return [kind], _of_items(list(value.items()))
        case Runner():
            return [kind], _unnamed([value._chain])
        case Node():
            return [value.call(lambda f: f.compare)], _of_stage(value, functions)
        case Dataset():
            in_memory = not (value.shards or hasattr(value, "inputs"))
            return _of_dataset(value), value.columns.items() if in_memory else ()
        case types.CodeType():
            return [value.co_code, str(value.co_names)], _unnamed(value.co_consts)
        case types.FunctionType():
            return [value.__qualname__], _of_function(value)
        case types.MethodType():
            return [kind], [("self", value.__self__), ("method", value.__func__)]
        case types.ModuleType():
            return [value.__name__], ()
        case type():
            return [value.__qualname__], _of_class(value)
        case staticmethod() | classmethod() | property():
            return [kind], _unnamed([getattr(value, "__func__", getattr(value, "fget", None))])
    return [kind], _of_object(value)


def _unnamed(values: Iterable[Any]) -> Parts:
    return (("", value) for value in values)


def _of_items(items: Any) -> Parts:
    if len(items) < _ITEMS:
        yield from _unnamed(items)
        return
    for start in range(0, len(items), _ITEMS):
        some = items[start : start + _ITEMS]
        try:  # marshal is many times faster, but takes only plain data
            yield "", xxhash.xxh3_64_digest(marshal.dumps(some, 2))
        except ValueError:
            yield from _unnamed(some)


def _of_array(array: Any) -> Iterator[Any]:
    yield f"{array.dtype} {tuple(array.shape)}"
    if isinstance(array, np.ndarray):
        size, width, flat = array.size, array.itemsize, array.flat
    elif array.is_meta or array.is_quantized or array.layout != torch.strided:
        yield repr(array)
        return
    else:
        size, width, flat = array.numel(), array.element_size(), array.detach().reshape(-1)
    run = max(1, _RUN_BYTES // max(1, width))
    for start in range(0, size, run * -(-max(1, size * width) // _WHOLE_BYTES)):
        if isinstance(values := flat[start : start + run], torch.Tensor):
            with serial_torch():
                values = values.cpu().contiguous().view(torch.uint8).numpy()
        yield values.tobytes()


def _of_stage(stage: Node, functions: bool) -> Parts:
    held = (value for value in vars(stage).values() if isinstance(value, Node))  # e.g. by a join
    for number, source in enumerate(dict.fromkeys([*stage.inputs, *held])):
        yield f"{source.name}{number}", source
    if isinstance(stage, Read):
        yield "data", stage.dataset
    elif isinstance(stage, Items):
        yield "data", stage.items
    else:
        yield "arguments", stage.details
        for number, fn in enumerate(stage.functions if functions else ()):
            yield f"function{number}", fn


def _of_dataset(dataset: Dataset) -> Iterator[str]:
    specs = [(name, column.spec) for name, column in dataset.columns.items()]
    yield f"{dataset.identity} {len(dataset)} {specs} {getattr(dataset, 'inputs', '')}"
    # Only the identity of paged shards covers every byte.
    files = (shard for shard in dataset.shards if not shard.path.endswith(".pages"))
    yield from (f"{shard.size} {shard._version}" for shard in files)
    if isinstance(dataset, FileSet):
        yield str(stamp_of_files(map(dataset.files.path, range(len(dataset)))))


def _of_function(fn: types.FunctionType) -> Parts:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is not assigned yet
            yield name, cell.cell_contents
    if _is_library(fn.__globals__.get("__name__")):
        return
    yield from _unnamed([fn.__code__, fn.__defaults__, fn.__kwdefaults__])
    names = list(dict.fromkeys(_names_in(fn.__code__)))
    for name in filter(fn.__globals__.__contains__, names):
        yield name, (value := fn.__globals__[name])
        if inspect.ismodule(value) and not _is_library(value.__name__):
            yield from ((f"{name}.{n}", vars(value)[n]) for n in names if n in vars(value))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _names_in(constant)


def _of_class(cls: type) -> Parts:
    for base in (base for base in cls.__mro__ if not _is_library(base.__module__)):
        members = vars(base).items()
        yield from ((n, v) for n, v in members if not n.startswith("__") or inspect.isfunction(v))


def _of_object(value: Any) -> Parts:
    """Yield the state that pickle would store, or else the object's attributes."""
    yield "class", type(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # such as a lock or an open file
        reduced = ""
    if isinstance(reduced, str):
        yield from [("name", reduced), *getattr(value, "__dict__", {}).items()]
        return
    _, arguments, state, *members = (*reduced, None, None, None)[:5]
    yield from _unnamed([arguments, *(list(each) for each in members if each)])
    yield from state.items() if type(state) is dict else _unnamed([state])


@functools.cache
def _is_library(module: str | None) -> bool:
    """Whether a module is an installed library. Its code is then hashed by name alone."""
    if str(module).partition(".")[0] in (*sys.builtin_module_names, __name__.partition(".")[0]):
        return True
    path = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and ("-packages" in path or path.startswith(_STANDARD_LIBRARY))
