"""Lets TRL's trainers, which insist on the types of `datasets`, prepare the samples of a pipe."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
from datasets import IterableDataset

from ..errors import UsageError
from ..pipe import Pipe

Sample = dict[str, Any]


class PreparedPipe(IterableDataset):
    """Stands in for a pipe, and notes the steps that TRL asks for. They run in the collator.

    So the pipe keeps its length, splits and resume. Rows that are packed or batched are finished,
    and get no steps.
    """

    column_names = None

    def __init__(
        self,
        pipe: Pipe,
        maps: Sequence[Callable[[Sample], Sample]] = (),
        filters: Sequence[Callable[[Sample], bool]] = (),
    ) -> None:
        self.pipe, self._maps, self._filters = pipe, maps, filters

    def __repr__(self) -> str:
        return repr(self.pipe)

    def __len__(self) -> int:
        return len(self.pipe)

    def __iter__(self) -> Iterator[Sample]:
        """Yield only the first sample, from which TRL learns the fields."""
        return iter(self.prepared([self.pipe.peek()]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (cloudpickle.dumps((self.pipe, self._maps, self._filters)),)

    def map(
        self,
        function: Callable[..., Sample],
        fn_kwargs: Mapping[str, Any] | None = None,
        remove_columns: str | Sequence[str] | None = None,
        batched: bool = False,
    ) -> PreparedPipe:
        assert not batched
        if self.pipe._traits.packed or self.pipe._traits.batched:
            return self
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or ()

        def step(sample: Sample) -> Sample:
            made = function(sample, **(fn_kwargs or {}))
            return {name: v for name, v in sample.items() if name not in removed} | made

        return PreparedPipe(self.pipe, [*self._maps, step], self._filters)

    def filter(self, function: Callable[[Sample], bool]) -> PreparedPipe:
        return PreparedPipe(self.pipe, self._maps, [*self._filters, function])

    def shuffle(self, seed: int) -> PreparedPipe:
        raise UsageError("remove shuffle_dataset=True, and shuffle the pipe itself")

    def select_columns(self, names: Sequence[str]) -> PreparedPipe:
        raise UsageError(
            "packing=True cannot pack a pipe. Remove it, and use pipe.pack() or the chat recipe."
        )

    def prepared(self, samples: list[Sample]) -> list[Sample]:
        """Apply TRL's steps to the samples of a batch.

        TRL filters out samples whose answer is truncated away. If that would leave none, all are
        kept, with no gradient, since one rank alone cannot skip a step.
        """
        if not self._maps:
            return samples
        samples = [{name: _plain(value) for name, value in each.items()} for each in samples]
        for step in self._maps:
            samples = list(map(step, samples))
        return [each for each in samples if all(keep(each) for keep in self._filters)] or samples


def _unpickled(data: bytes) -> PreparedPipe:
    """Rebuild a `PreparedPipe`. TRL's steps are closures, so spawned workers need cloudpickle."""
    return PreparedPipe(*cloudpickle.loads(data))


def _plain(value: Any) -> Any:
    """Convert a 1-D array, such as token ids, to a list, as `datasets` gives it."""
    return value.tolist() if getattr(value, "ndim", None) == 1 else value
