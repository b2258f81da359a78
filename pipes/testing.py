"""A check that a pipe keeps the laws, for those who add a format, a decoder or a stage."""

from __future__ import annotations

import json
import pickle
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from .core.collate import collate, to_array, uncollate
from .errors import UsageError
from .pipe import Pipe
from .stages.limit import LimitEpoch
from .stages.node import linearize

__all__ = ["check_laws"]

_EPOCH = 1
_RESUMES = 8


def check_laws(pipe: Pipe, *, world_size: int = 3, num_workers: int = 2) -> None:
    """Run a small pipe many times, and raise an `AssertionError` that names a broken law.

    It checks that the items are reproducible, also after pickling and in real workers; that `len`
    is true; that ranks share the items exactly; that every kind of resume continues exactly; that
    batches hold the values of their samples; and that nothing overwrites a yielded item.

    Args:
        pipe: A pipe that ends, of some hundred items. Leave the splits out, and they are added.
            If it has `split_by_rank`, only the ranks' steps are compared.
        world_size: How many ranks to share it among.
        num_workers: How many DataLoader workers to run it in.

    >>> import shardpipes as sp
    >>> check_laws(sp.from_iterable(range(20)).shuffle(8), num_workers=0)
    >>> seen = []
    >>> check_laws(sp.from_iterable(range(20)).map(lambda x: seen.append(x) or len(seen)))
    Traceback (most recent call last):
    AssertionError: same inputs, same stream: a second run differs at item 0
    """
    if pipe._traits.endless:
        raise UsageError("check_laws() needs a pipe that ends; add limit_epoch(n)")
    expected = _check_repeatable(pipe)
    _check_epochs(pipe, expected)
    _check_resume(pipe, expected)
    _check_batches(pipe)
    _check_ranks(pipe, world_size)
    _check_workers(pipe, expected, num_workers)


def _check_repeatable(pipe: Pipe) -> list[int]:
    kept = [(item, _key(item)) for item in _at(pipe)]
    expected = [key for _, key in kept]
    if not expected:
        raise UsageError("check_laws() needs a pipe that is not empty")
    law = "same inputs, same stream"
    _same(_keys(_at(pipe)), expected, f"{law}: a second run")
    _same(_keys(_at(pickle.loads(pickle.dumps(pipe)))), expected, f"{law}: a pickled copy")
    _same(_keys(item for item, _ in kept), expected, "a batch belongs to its caller: a kept item")
    if pipe._traits.indexed and len(pipe) != len(expected):
        raise AssertionError(f"true length: len is {len(pipe)}, but {len(expected)} items came")
    return expected


def _check_epochs(pipe: Pipe, expected: list[int]) -> None:
    fresh = _fresh(pipe)
    next(iter(fresh))
    _same([_key(fresh.peek())], expected[:1], "epochs: peek()")
    _same(_keys(fresh), expected, "epochs: the second iteration")


def _check_resume(pipe: Pipe, expected: list[int]) -> None:
    live = _at(pipe)
    items = iter(live)
    states = [live.state_dict(), *(live.state_dict() for _ in items)]
    for step in np.unique(np.linspace(0, len(expected), _RESUMES, dtype=int)).tolist():
        by_position, by_checkpoint, by_state = _fresh(pipe), _fresh(pipe), _fresh(pipe)
        by_position.resume(_EPOCH, step)
        by_checkpoint.restore(json.loads(json.dumps(live.checkpoint(_EPOCH, step))))
        by_state.load_state_dict(json.loads(json.dumps(states[step])))
        for resumed in (by_position, by_checkpoint, by_state):
            _same(_keys(resumed), expected[step:], f"resume: the run from step {step}")


def _check_batches(pipe: Pipe) -> None:
    """Check that batches match their samples. Different code reads each of the two."""
    if pipe._traits.indexed and not pipe._traits.batched:
        specs = pipe._traits.fields
        batches = pipe.batch(3), pipe.batch(3, collate=lambda samples: collate(samples, specs))
        values = [[_key(batch, exact=False) for batch in _at(each)] for each in batches]
        _same(values[0], values[1], "batches hold their samples: a batch that is read whole")


def _check_ranks(pipe: Pipe, world_size: int) -> None:
    traits = pipe._traits
    if traits.by_rank or traits.by_worker:
        steps = pipe.check(world_size=world_size).steps
        if traits.indexed and len(set(steps)) > 1:
            raise AssertionError(f"equal steps: the ranks have {steps}")
        return

    def shares(world: int) -> list[Pipe]:
        split = [
            pipe.split_by_rank(remainder="keep", rank=r, world_size=world) for r in range(world)
        ]
        return [_at(share) for share in split]

    whole, parts = Counter(_keys(_at(pipe))), [_keys(share) for share in shares(world_size)]
    _once([key for part in parts for key in part], whole, f"{world_size} ranks")
    # After a restore, a limited epoch leaves items to the next, and replacements may differ.
    stages = linearize(pipe._chain)[1]
    varies = any(isinstance(s, LimitEpoch) for s in stages) or any(
        s.facts.replaces for s in pipe._chain.nodes()
    )
    if traits.indexed and not varies:
        step = min(map(len, parts)) // 2
        seen, state = [k for part in parts for k in part[:step]], shares(world_size)[0]
        for share in shares(world_size + 1):
            share.restore(state.checkpoint(_EPOCH, step))
            seen += _keys(share)
        _once(seen, whole, f"{world_size} ranks that come back as {world_size + 1}")


def _check_workers(pipe: Pipe, expected: list[int], num_workers: int) -> None:
    traits = pipe._traits
    split = _at(pipe if traits.by_worker else pipe.split_by_worker())
    items = list(split.loader(num_workers, persistent_workers=False))
    if traits.indexed or not traits.by_worker:
        _same(_keys(items), expected, f"same inputs, same stream: a run on {num_workers} workers")
    else:  # each worker shuffles and batches its own share
        found, whole = (_samples(each, traits.batched) for each in (items, _at(pipe)))
        _once(found, Counter(whole), f"{num_workers} workers")


def _fresh(pipe: Pipe) -> Pipe:
    return type(pipe)(pipe._chain, pipe._calls)


def _at(pipe: Pipe) -> Pipe:
    twin = _fresh(pipe)
    twin.set_epoch(_EPOCH)
    return twin


def _same(found: list[int], expected: list[int], what: str) -> None:
    if found != expected:
        pairs = enumerate(zip([*found, None], [*expected, None], strict=False))
        raise AssertionError(f"{what} differs at item {next(n for n, (a, b) in pairs if a != b)}")


def _once(found: list[int], whole: Counter[int], who: str) -> None:
    lost, added = (whole - Counter(found)).total(), (Counter(found) - whole).total()
    if lost or added:
        raise AssertionError(f"every sample once: {who} lose {lost} items and add {added}")


def _samples(items: Iterable[Any], batched: bool) -> list[int]:
    samples = [sample for item in items for sample in (uncollate(item) if batched else [item])]
    return [_key(sample, exact=False) for sample in samples]


def _keys(items: Iterable[Any]) -> list[int]:
    return [_key(item) for item in items]


def _key(item: Any, exact: bool = True) -> int:
    """A hash of all of an item's values. Unless `exact`, types and stacking do not count."""
    return xxhash.xxh3_64_intdigest(ascii(_plain(item, exact)).encode())


def _plain(value: Any, exact: bool) -> Any:
    if isinstance(value, torch.Tensor):
        value = to_array(value.cpu())
    if isinstance(value, np.ndarray | np.generic | Image.Image):
        array = np.asarray(value)
        if array.dtype == object or not array.ndim:
            return _plain(array.tolist(), exact)
        if not exact:
            return array.tolist()
        return array.shape, str(array.dtype), xxhash.xxh3_64_intdigest(array.tobytes())
    if isinstance(value, Mapping):
        return {name: _plain(part, exact) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, exact) for part in value]
    return value if isinstance(value, int | float | str | bytes | None) else pickle.dumps(value)
