"""Zarr 2 and 3 stores: a lone array, a group of arrays, or OME-Zarr."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._util.validate import check_int
from ...core.dataset import Dataset
from ...core.patch import patch_from
from ...core.window import Window
from ...errors import DataError, UsageError
from ...storage import Shard
from ...storage.names import check_name
from ...storage.patterns import natural
from ...storage.shard import is_local, name_of
from ..format import Format
from .array import describing, read_part
from .conventions import along_samples
from .ome import KINDS, Images, ome_of
from .reader import ArrayGroup, Shards, missing_field, open_arrays
from .zarr_array import Json, ZarrStore

_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_EPISODE_ENDS = "meta/episode_ends"  # of diffusion-policy's replay buffers
_DEEPEST = 32


def open_zarr(
    shards: Shards,
    fields: Sequence[str] | None = None,
    *,
    stacked: bool = True,
    patch: Any = None,
    window: Window | None = None,
    name_field: str | None = None,
    level: int = 0,
    channels: Sequence[str | int] | None = None,
    mask_and_scale: bool = True,
) -> Dataset:
    level = check_int("level", level, 0)
    channels = [channels] if isinstance(channels, str | int) else channels
    if channels is not None and not len(channels):
        raise UsageError("channels must name at least one channel")

    def describe(shard: Shard, names: Sequence[str] | None) -> list[ArrayGroup]:
        if name_of(shard) not in _MARKERS:
            raise UsageError(
                f"{shard.path} is no Zarr store. Name a folder that holds one of {_MARKERS}."
            )
        store = ZarrStore(shard)
        with describing(store.root):
            if not KINDS.isdisjoint(ome := ome_of(store.attributes(""))):
                return Images(store, names, level, channels, stacked).groups(ome)
            if level or channels is not None:
                raise UsageError(f"{store.root} is not OME-Zarr; leave level= and channels= out")
            return [_group(store, names, stacked, mask_and_scale)]

    return open_arrays(describe, shards, fields, stacked, patch_from(patch), window, name_field)


def _group(
    store: ZarrStore, names: Sequence[str] | None, stacked: bool, scaled: bool
) -> ArrayGroup:
    ends = None
    if name_of(store.marker) != ".zgroup" and (lone := store.metadata("")):
        found = {"": lone}
    else:
        ends = store.metadata(_EPISODE_ENDS) if stacked else None
        found = dict(_walk(store, "") if names is None else _named(store, names))
    attributes = {path: _attributes(store, path, metadata) for path, metadata in found.items()}
    if names is None and stacked and "" not in found:
        axes = {
            p: m.get("dimension_names") or attributes[p].get("_ARRAY_DIMENSIONS", ())
            for p, m in found.items()
        }
        chosen = along_samples({path: (m["shape"], axes[path]) for path, m in found.items()})
        found = {path: found[path] for path in chosen if not (ends and path.startswith("meta/"))}
    arrays = {p: store.array(p, m, attributes[p] if scaled else None) for p, m in found.items()}
    if not ends:
        return ArrayGroup(store.root, "", arrays)
    array = store.array(_EPISODE_ENDS, ends)
    stops = np.empty(array.shape, np.int64)
    for part in array.parts([0], stops):
        read_part(part)
    return ArrayGroup(store.root, "", arrays, [0, *stops[:-1].tolist()])


def _attributes(store: ZarrStore, path: str, metadata: Json) -> Json:
    return (metadata.get("attributes") or {}) if store.is_v3 else store.attributes(path)


def _named(store: ZarrStore, names: Sequence[str]) -> Iterator[tuple[str, Json]]:
    for name in names:
        if (metadata := store.metadata(check_name(name, "fields="))) is None:
            try:
                offered = [path for path, _ in _walk(store, "")]
            except DataError:
                offered = []
            raise missing_field(store.root, name, offered)
        yield name, metadata


def _walk(store: ZarrStore, folder: str) -> Iterator[tuple[str, Json]]:
    """Yield the path and metadata of each array below a group."""
    if not folder and not is_local(store.marker) and (paths := _consolidated(store)):
        yield from ((path, found) for path in paths if (found := store.metadata(path)))
        return
    if folder.count("/") > _DEEPEST:
        raise ValueError(f"its groups nest more than {_DEEPEST} deep")
    for name in store.folders(folder):
        if metadata := store.metadata(path := f"{folder}/{name}".lstrip("/")):
            yield path, metadata
        else:
            yield from _walk(store, path)


def _consolidated(store: ZarrStore) -> list[str]:
    """List the paths in the consolidated metadata. That avoids listing all chunks of a bucket."""
    if store.is_v3:
        listed = (store.document("", "zarr.json") or {}).get("consolidated_metadata") or {}
        paths = list(listed.get("metadata", ()))
    else:
        keys = (store.document("", ".zmetadata") or {}).get("metadata", ())
        paths = [key.removesuffix("/.zarray") for key in keys if key.endswith("/.zarray")]
    return sorted((check_name(path, store.root) for path in paths), key=natural)


ZARR = Format(
    "zarr",
    [],
    None,
    open_zarr,
    manifests=dict.fromkeys(_MARKERS, lambda marker: [marker]),
    by_field=True,
)
