"""How many workers suit a chain, and how many of its items should travel in one message."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from .._util.threads import fair_share
from ..core.plan import Context
from ..stages.decode import Decode
from ..stages.node import Node
from ..stages.sources import Read
from .user_code import holds_model

_MOST_WORKERS = 16  # with more cores, each worker decodes on several threads
_MESSAGE_BYTES = 12 << 20
_MOST_IN_MESSAGE = 64


class WorkerSettings(NamedTuple):
    """The settings that `pipe.loader()` gives to the copies of its pipe in its workers."""

    in_message: int = 1
    """The items sent in one message. Each message costs as much as copying a megabyte."""
    split: bool = False
    """Split an indexed chain as if it had `split_by_worker()`."""


def suitable_workers(chain: Node) -> int:
    """Choose the number of workers that is fastest and changes no item. 0 means threads."""
    cores, traits = fair_share(), chain.traits
    if cores < 2 or not traits.indexed or multiprocessing.current_process().daemon:
        return 0
    # A forked worker can use no GPU, and would not see a model's new weights.
    if traits.on_device or holds_model(chain) or not _computes(chain):
        return 0
    return min(cores - (cores > 4), _MOST_WORKERS)  # the training loop needs a core too


def items_in_message(chain: Node, ctx: Context) -> int:
    """Choose how many items to send together: several only if they are small and not computed."""
    sources = [stage for stage in chain.nodes() if not stage.inputs]
    is_sized = all(isinstance(stage, Read) and stage.dataset.nbytes for stage in sources)
    if not (chain.traits.indexed and is_sized) or chain.traits.on_device or _computes(chain):
        return 1
    return max(1, min(_MESSAGE_BYTES // chain.plan(ctx).hints.nbytes, _MOST_IN_MESSAGE))


def _computes(chain: Node) -> bool:
    return any(stage.functions or isinstance(stage, Decode) for stage in chain.nodes())


def in_messages(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    """Yield a worker's items in lists of `size`. On an error, yield the earlier items first."""
    while True:
        message: list[Any] = []
        try:
            message.extend(islice(items, size))
        finally:
            if message:
                yield message
        if len(message) < size:
            return


def from_messages(messages: Iterator[list[Any]], workers: int, size: int) -> Iterator[Any]:
    """Yield the items of messages that come from each worker in turn, in the order of steps."""
    while True:
        latest: list[list[Any]] = []
        for step in range(workers * size):
            if step < workers:
                latest.append(next(messages, [])[::-1])
            if not latest[step % workers]:
                for _ in messages:  # the epoch has ended, or this raises a worker's error
                    pass
                return
            yield latest[step % workers].pop()
