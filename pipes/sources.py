"""The functions that start a chain."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from numbers import Real
from typing import Any

from torch.utils.data import IterableDataset

from ._util.validate import check_choice, check_seed
from .errors import UsageError
from .formats.image_folder import open_image_folder
from .formats.registry import find_sources
from .pipe import Pipe
from .stages import combine
from .stages.node import Node
from .stages.sources import Items, Iterated, Read, ShardList


def list_shards(
    source: Any,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    allow_commands: bool = False,
) -> Pipe:
    """The files that `source` names, as `Shard`s in natural order.

    Args:
        source: A file, folder, glob, brace pattern, URL, or a list of those. For aligned npy
            files, a dict from field name to any of those.
        storage_options: Settings and credentials for remote storage.
        cache_dir: With `cache_bytes`, where and how much remote data is kept on this machine.
        allow_commands: Run sources that start with "pipe:" in a shell, as WebDataset does.
    """
    found = find_sources(
        source,
        storage_options=storage_options,
        cache_dir=cache_dir,
        cache_bytes=cache_bytes,
        allow_commands=allow_commands or None,
    )
    by_field = found if isinstance(found, dict) else None
    shards = [s for part in found.values() for s in part] if isinstance(found, dict) else found
    if not shards:
        raise UsageError("list_shards() was given no source; pass a file, folder or pattern")
    # Not the source itself: a URL may hold a signature, and a list may be long.
    more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    return Pipe(ShardList(shards, by_field), (f"list_shards({shards[0].path!r}{more})",))


def image_folder(root: str | os.PathLike[str]) -> Pipe:
    """`{"image": bytes, "label": int}` for each image in `root/CLASS/`.

    Order and labels are those of torchvision's `ImageFolder`: label `i` is the `i`-th folder in
    sorted order. Hidden files and folders are ignored.
    """
    return Pipe(Read(open_image_folder(root)), (f"image_folder({os.fspath(root)!r})",))


def from_iterable(items: Any) -> Pipe:
    """The items of a sequence or a map-style dataset, which are indexed, or of a re-iterable."""
    if isinstance(items, Pipe):  # run as a stream, its splits would be applied twice
        return Pipe(items._chain, items._calls)
    kind = type(items).__name__
    if isinstance(items, Iterator):
        raise UsageError(
            f"a {kind} is used up after one epoch. Pass a list, or an object whose __iter__ "
            "starts anew, or write from_iterable([argument]).flat_map(generator_function)."
        )
    if isinstance(items, str | bytes | Set | Mapping) and not isinstance(items, type({}.keys())):
        raise UsageError(f"a {kind} is not an ordered series of items; pass a list of them")
    by_index = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if by_index and not isinstance(items, IterableDataset):
        return Pipe(Items(items), (f"from_iterable({kind})",))
    if not isinstance(items, Iterable):
        raise UsageError(f"from_iterable() takes a sequence, a dataset or an iterable, not {kind}")
    return Pipe(Iterated(items), (f"from_iterable({kind})",))


def mix(
    pipes: Sequence[Pipe],
    weights: Sequence[float] | None = None,
    *,
    until: str = "first",
    seed: int | None = None,
) -> Pipe:
    """Items drawn from several pipes by a seeded schedule. Split every input, or the mix.

    Args:
        weights: The share of each input; by default, its length.
        until: "first" ends when an input runs out; "all" cycles the shorter ones until every
            input has been seen whole.
    """
    check_choice("until", until, "first", "all")
    chains, shares = _chains("mix", pipes), None
    if weights is not None:
        valid = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in weights)
        if not valid or len(weights) != len(chains) or not any(weights):
            raise UsageError(
                f"weights must be {len(chains)} numbers, one for each pipe, none negative and not "
                f"all zero; not {weights!r}"
            )
        shares = tuple(map(float, weights))
    return _combined(combine.Mix(chains, shares, until, check_seed(seed)), pipes)


def concat(pipes: Sequence[Pipe]) -> Pipe:
    """One pipe after another."""
    chains = _chains("concat", pipes)
    joined = _combined(combine.Concat(chains), pipes)
    lists = [c.items for c in chains if isinstance(c, ShardList) and c.by_field is None]
    if len(lists) < len(chains):
        return joined
    # Lists of files make one list, which a reader can take and a split never pads.
    return Pipe(ShardList([shard for shards in lists for shard in shards]), joined._calls)


def zip(pipes: Sequence[Pipe]) -> Pipe:
    """Pipes of one length side by side: dicts are merged, and other items make tuples."""
    return _combined(combine.Zip(_chains("zip", pipes)), pipes)


def _chains(name: str, pipes: Sequence[Pipe]) -> tuple[Node, ...]:
    if not (isinstance(pipes, Sequence) and pipes and all(isinstance(p, Pipe) for p in pipes)):
        raise UsageError(f"{name}() takes a list of pipes, as in {name}([first, second])")
    return tuple(pipe._chain for pipe in pipes)


def _combined(stage: Node, pipes: Sequence[Pipe]) -> Pipe:
    options = stage.call().partition("(")[2]
    return Pipe(stage, (f"{stage.name}({list(pipes)}{', ' * (options != ')')}{options}",))
