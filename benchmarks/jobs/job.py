"""What a job is, and the helpers that jobs share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import shardpipes as sp

from .. import synthetic

Epoch = Callable[[], Iterable[Any]]
"""Gives the batches of one more epoch. Each has a "label", by which the contenders are checked."""


@dataclass(frozen=True)
class Contenders:
    plain: Epoch
    ours: sp.Pipe | Epoch
    """A pipe is timed through a stock DataLoader, and through `pipe.loader()`."""


@dataclass(frozen=True)
class Inputs:
    data: Path
    """The folder in which datasets are kept between runs."""
    count: int
    photos: tuple[Path, ...]

    def kept(self, name: str, write: Callable[[Path], Any]) -> Path:
        return synthetic.kept(self.data / f"job-{name}-{self.count}", write)


@dataclass(frozen=True)
class Job:
    build: Callable[[Inputs], Contenders]
    count: int
    """The samples at the smaller size. The larger has ten times as many."""
    against: str


JOBS: dict[str, Job] = {}


def job(count: int, against: str) -> Callable[[Callable[[Inputs], Contenders]], Any]:
    """Add a function to `JOBS` under its name."""

    def add(build: Callable[[Inputs], Contenders]) -> Any:
        JOBS[build.__name__.strip("_").replace("_", "-")] = Job(build, count, against)
        return build

    return add


@dataclass(frozen=True)
class MapStyle:
    count: int
    get: Callable[[int], Any]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.get(index)


def map_style(count: int, get: Callable[[int], Any], batch: int, **options: Any) -> Epoch:
    """A map-style dataset in a shuffling DataLoader without workers."""
    return DataLoader(MapStyle(count, get), batch, shuffle=True, **options).__iter__


def shuffled(source: Any, reader: str = "paged", **options: Any) -> sp.Pipe:
    return synthetic.chain(source, reader, **options).shuffle(50_000)


def hugging_face(folder: Path, kind: str) -> Any:
    """The files in `folder`, which `datasets` converts to Arrow now."""
    import datasets

    datasets.disable_progress_bars()
    reader = getattr(datasets.Dataset, f"from_{kind}")
    paths = sorted(map(str, folder.iterdir()))
    return reader(paths, cache_dir=f"{folder}-arrow")
