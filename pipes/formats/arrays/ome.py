"""OME-Zarr 0.4 and 0.5: images with levels, channels and labels, and plates of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, takewhile
from typing import Any

import numpy as np

from ..._util.threads import ordered_map
from ...errors import DataError, UsageError
from ...storage.cache import key_of
from ...storage.names import check_name
from ...storage.shard import REMOTE_THREADS, is_distant, open_file, settings_of
from .array import ChunkedArray, describing
from .reader import ArrayGroup, missing_field
from .zarr_array import Json, ZarrStore, placed

Wells = dict[str, dict[str, str]]
"""For each well, the layout of each of its positions."""

IMAGE = "image"
KINDS = frozenset(["plate", "well", "multiscales", "bioformats2raw.layout"])

_FEW = 256  # up to this many positions, scanning again is quicker than the cache
_PROBES = 16
_TYPES = {"t": "time", "c": "channel"}


def ome_of(attributes: Json) -> Json:
    ome: Json = attributes.get("ome", attributes)
    return ome


@dataclass(frozen=True)
class Images:
    """Finds the images of a store.

    A *layout* is JSON text that describes an image completely, except for its path. A plate's
    positions mostly share one. A *well* is any group that lists images.
    """

    store: ZarrStore
    fields: Sequence[str] | None
    level: int
    channels: Sequence[str | int] | None
    stacked: bool

    def groups(self, ome: Json) -> list[ArrayGroup]:
        wells = [""]
        with describing(self.store.root):
            if "plate" in ome:
                wells = [self._path("", well["path"]) for well in ome["plate"]["wells"]]
            found, key = self._remembered(wells) if "plate" in ome else (self._scan(wells), None)
            models: dict[str, dict[str, tuple[str, ChunkedArray]]] = {}
            groups = []
            for well, layouts in found.items():
                for position, layout in layouts.items():
                    if layout not in models:
                        models[layout] = self._arrays(position, json.loads(layout))
                    verify = key and partial(self._verify, key, well, layouts, position)
                    arrays = {
                        name: placed(array, _joined(position, path), verify or None)
                        for name, (path, array) in models[layout].items()
                    }
                    groups.append(ArrayGroup(self.store.root, position, arrays))
        if not groups:
            raise DataError(f"{self.store.root} holds no images. Write it again.")
        return groups

    def _remembered(self, wells: list[str]) -> tuple[Wells, int | None]:
        """Scan a plate, or get a large plate's scan from the machine's cache.

        For a cached scan, also return its cache key. A few of its positions are verified here, and
        each of the others when it is first read.
        """
        cache, scanned = settings_of(self.store.marker).cache(), list[Wells]()
        stamp = open_file(self.store.marker).stamp
        key = key_of("plate 1", stamp, self.store.root, str((wells, self.fields, self.level)))

        def scan() -> Any:
            scanned.append(self._scan(wells))
            numbers: dict[str, int] = {}
            found = {
                well: {p: numbers.setdefault(text, len(numbers)) for p, text in layouts.items()}
                for well, layouts in scanned[0].items()
            }
            return list(numbers), found

        def is_current(note: Any) -> bool:
            found = _expanded(*note)
            every = [(well, position) for well in found for position in found[well] or [""]]
            probes = every[:: len(every) // _PROBES + 1]
            same = ordered_map(
                lambda p: self._is_as(p[0], found[p[0]], p[1]), probes, self._threads()
            )
            return len(every) > _FEW and all(same)

        found = _expanded(*cache.note(key, scan, is_current))
        return found, None if scanned else key

    def _is_as(self, well: str, layouts: dict[str, str], position: str) -> bool:
        try:
            return self._positions(well) == list(layouts) and self._layout(position) == layouts.get(
                position
            )
        except DataError:
            return False

    def _verify(self, key: int, well: str, layouts: dict[str, str], position: str) -> None:
        if self._positions(well) != list(layouts) or self._layout(position) != layouts[position]:
            settings_of(self.store.marker).cache().discard(key)
            raise DataError(
                f"{self.store.path(position)} or its well has changed since this machine last "
                "listed the plate. Build the pipe again to read the new data."
            )

    def _threads(self) -> int:
        return REMOTE_THREADS if is_distant(self.store.marker) else 0

    def _scan(self, wells: list[str]) -> Wells:
        positions = list(ordered_map(self._positions, wells, self._threads()))
        layouts = ordered_map(self._layout, chain.from_iterable(positions), self._threads())
        pairs = zip(wells, positions, strict=True)
        return {well: {position: next(layouts) for position in own} for well, own in pairs}

    def _path(self, folder: str, name: Any) -> str:
        return _joined(folder, check_name(name, self.store.path(folder)))

    def _positions(self, well: str) -> list[str]:
        with describing(self.store.path(well)):
            ome = ome_of(self.store.attributes(well))
            if well or "well" in ome:
                return [self._path(well, image["path"]) for image in ome["well"]["images"]]
            if "multiscales" in ome:
                return [""]
            return list(takewhile(self.store.attributes, map(str, count())))  # from bioformats2raw

    def _layout(self, position: str) -> str:
        return replace(self, store=self.store.near(position))._read_layout(position)

    def _read_layout(self, position: str) -> str:
        with describing(self.store.path(position)):
            ome, labels = ome_of(self.store.attributes(position)), _joined(position, "labels")
            arrays = {IMAGE: self._level(position, "", ome)}
            if self.fields is None or set(self.fields) != {IMAGE}:
                names = ome_of(self.store.attributes(labels)).get("labels", [])
                for name in self.fields or ():
                    if name not in (IMAGE, *names):
                        raise missing_field(self.store.path(position), name, [IMAGE, *names])
                for name in (n for n in names if n in (self.fields or names)):
                    path = self._path("labels", name)
                    label = ome_of(self.store.attributes(_joined(position, path)))
                    arrays[path if name == IMAGE else name] = self._level(position, path, label)
            channels = [each.get("label") for each in ome.get("omero", {}).get("channels", [])]
        return json.dumps({"arrays": arrays, "channels": channels})

    def _level(self, position: str, folder: str, ome: Json) -> tuple[str, Json, list[str]]:
        """Return the path, the metadata and the axis kinds of an image's array at `self.level`."""
        scales, where = ome["multiscales"][0], self.store.path(_joined(position, folder))
        if self.level >= len(levels := scales["datasets"]):
            raise UsageError(f"{where} has {len(levels)} levels, so no level={self.level}")
        path = self._path(folder, levels[self.level]["path"])
        if (metadata := self.store.metadata(_joined(position, path))) is None:
            raise ValueError(f"its array {path!r} is missing")
        axes = [a if isinstance(a, dict) else {"name": a} for a in scales.get("axes", "tczyx")]
        if len(axes) != len(metadata["shape"]):
            raise ValueError(f"it names {len(axes)} axes for the shape {metadata['shape']}")
        kinds = [axis.get("type") or _TYPES.get(axis["name"].lower(), "space") for axis in axes]
        return path, {**metadata, "attributes": None}, kinds

    def _arrays(self, position: str, layout: Json) -> dict[str, tuple[str, ChunkedArray]]:
        """Open each field's array, with time as the first axis if `stacked`, and space last."""
        arrays, times = {}, 1
        for name, (path, metadata, kinds) in layout["arrays"].items():
            array = self.store.array(_joined(position, path), metadata)
            if name == IMAGE and self.channels is not None:
                array = self._with_channels(array, kinds, layout["channels"])
            ranks = [{"time": 0, "space": 2}.get(kind, 1) for kind in kinds]
            array = array.transposed(sorted(range(len(kinds)), key=ranks.__getitem__))
            if self.stacked and "time" not in kinds:
                array = array.repeated(times)
            elif self.stacked and array.shape[0] == 1 < times:  # one label for all times
                array = array.picked(0, (0,) * times)
            times = array.shape[0] if name == IMAGE else times
            if self.fields is None or name in self.fields:
                arrays[name] = path, array
        return arrays

    def _with_channels(
        self, array: ChunkedArray, kinds: list[str], names: list[Any]
    ) -> ChunkedArray:
        if "channel" not in kinds:
            raise UsageError(f"{array.store.name} has no axis of channels; leave channels= out")
        axis, indexes = kinds.index("channel"), []
        for channel in self.channels or ():
            index = names.index(channel) if names.count(channel) == 1 else channel
            if not (isinstance(index, int | np.integer) and 0 <= index < array.shape[axis]):
                raise UsageError(
                    f"{array.store.name} has no single channel {channel!r}; choose from {names}, "
                    f"or from the numbers 0 to {array.shape[axis] - 1}"
                )
            indexes.append(int(index))
        return array.picked(axis, indexes)


def _expanded(layouts: list[str], wells: dict[str, dict[str, int]]) -> Wells:
    return {well: {p: layouts[n] for p, n in own.items()} for well, own in wells.items()}


def _joined(folder: str, name: str) -> str:
    return f"{folder}/{name}".strip("/")
