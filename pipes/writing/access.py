"""Random access to an indexed pipe, for writers that divide its samples among processes."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from ..core.lazy import Lazy
from ..core.plan import Context, Plan
from ..epochs import checkpoint
from ..epochs.runner import Runner
from ..stages.node import Node


class RandomAccess:
    """The items of epoch 0, as one rank would yield them. It can be pickled."""

    def __init__(self, chain: Node) -> None:
        self._chain, self._ctx = chain, chain.seeded(Context(rank=(0, 1)))
        self._plan: Plan = chain.plan(self._ctx)

    @staticmethod
    def of(pipe: Runner) -> RandomAccess | None:
        traits = pipe._chain.traits
        return RandomAccess(pipe._chain) if traits.indexed and not traits.endless else None

    def __len__(self) -> int:
        return self._plan.length

    def take(self, start: int, stop: int) -> Lazy:
        return self._plan.select(np.arange(start, stop)).items

    @property
    def fingerprint(self) -> str:
        return json.dumps(checkpoint.fingerprint(self._chain, self._ctx))

    @property
    def kinds(self) -> Mapping[str, str]:
        return self._chain.traits.kinds

    def __reduce__(self) -> tuple[type[RandomAccess], tuple[Node]]:
        return RandomAccess, (self._chain,)
