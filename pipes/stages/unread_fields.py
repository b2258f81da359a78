"""Opens fields that a reader's `fields=` left out, for stages that plan from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle

from ..core.dataset import Dataset
from ..core.view import fields_to_open, view
from ..core.window import Window
from ..formats.format import Format
from ..formats.registry import Shards, open_any


@dataclass(frozen=True)
class Reopener:
    """Opens a reader's files again, for one field."""

    shards: Shards
    format: Format | str | None
    options: Mapping[str, Any]
    window: Window | None
    fields: Sequence[str]
    """The fields that the reader loads. They determine where patches are placed."""
    opened: dict[Any, Dataset] = field(default_factory=dict)

    def __call__(self, name: Any) -> Dataset:
        if name not in self.opened:
            fields = fields_to_open([name], self.window) or []
            if self.options.get("patch") is not None:
                fields += fields_to_open(self.fields, None) or []
            dataset = open_any(self.shards, self.format, fields=fields, **self.options)
            assert isinstance(dataset, Dataset)
            window = self.window and replace(self.window, offsets=None, mask=None)
            self.opened[name] = view(dataset, [name], None, window)
        return self.opened[name]

    def __reduce__(self) -> tuple[Any, ...]:
        # A user's format may hold lambdas.
        arguments = self.shards, self.format, self.options, self.window, self.fields
        return _loads, (cloudpickle.dumps(arguments),)


def _loads(arguments: bytes) -> Reopener:
    return Reopener(*cloudpickle.loads(arguments))
