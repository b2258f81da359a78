"""Migrations of the checkpoints of earlier releases.

Version 1 has no "details". Versions 1 and 2 count their steps in the order of release 0.1, and
some of that release's readers gave other samples. `upgrade` makes such a checkpoint look as if this
release had saved it, and notes under "migrated" up to which epoch its order holds. Those epochs
run on the chain that `as_released` returns.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core.plan import Context
from ..errors import DataError
from ..formats.files.folders import ClassFolders
from ..formats.tar.catalog import indexes_of, without_links
from ..formats.tar.names import KEY
from ..formats.tar.reader import dataset_of
from ..stages.node import Node, linearize, rewrite
from ..stages.pack import Pack
from ..stages.sources import Read
from .elastic import ElasticLayout
from .fingerprint import data_of, fingerprint
from .old_order import old_stage
from .schedules import as_json


def checksummed(state: dict[str, Any]) -> list[Any]:
    """List the values that the checksum of versions 1 and 2 covers."""
    position = "layout start state" if "start" in state else "epoch step layout progress detour"
    names = ["version", "data", "chain", *position.split(), "details", "hub"]
    return [state[name] for name in names if name in state]


def upgrade(state: dict[str, Any], chain: Node, ctx: Context) -> dict[str, Any]:
    """Migrate an intact checkpoint or `state_dict`, which is about to be compared with `chain`."""
    if state["version"] > 2:
        return state
    state = {"details": [{} for _ in state["chain"]], **state, "schedule": _schedule(state, chain)}
    state = _segmentation_recipe(state, chain, ctx)
    reader = None if state["data"] == data_of(chain) else _old_reader(state, chain)
    if reader:
        state["data"] = data_of(chain)
    migrated = {"until": _last_old_epoch(state, chain, ctx), "reader": reader}
    if "start" not in state:
        return {**state, "migrated": migrated}
    *position, restored = state["start"]
    restored = restored or {"layout": state["layout"][:-1], "detour": None}
    return {**state, "start": [*position, {**restored, "migrated": migrated}]}


def as_released(chain: Node, reader: str | None) -> Node:
    """Rebuild the chain with stages that choose and order their items as release 0.1 did."""
    return rewrite(rewrite(chain, _OLD_READERS[reader][1]) if reader else chain, old_stage)


def _segmentation_recipe(state: dict[str, Any], chain: Node, ctx: Context) -> dict[str, Any]:
    """Migrate the recipe's calls: decode, two maps and batch are now decode, batch and map."""
    calls, ours = state["chain"], fingerprint(chain, ctx)["chain"]
    for crop, last in [
        ("random_map(_random_crop)", "map(_renamed)"),
        ("map(_fit)", "map(_padded)"),
    ]:
        for at in range(len(calls) - 3):
            is_old = calls[at].endswith("_classes})") and calls[at + 1 : at + 3] == [
                "map(_paired)",
                crop,
            ]
            if is_old and ours[at + 2 : at + 3] == [last]:
                details = state["details"]
                calls = [*calls[:at], *ours[at : at + 3], *calls[at + 4 :]]
                return {
                    **state,
                    "chain": calls,
                    "details": [*details[:at], {}, {}, {}, *details[at + 4 :]],
                }
    return state


def _schedule(state: dict[str, Any], chain: Node) -> dict[str, Any] | None:
    """Parse the arguments of a leading mix, which old checkpoints stored only as text."""
    at = sum(stage.facts.in_fingerprint for stage in linearize(chain)[0].nodes()) - 1
    if at >= len(state["chain"]) or not state["chain"][at].startswith("mix("):
        return None
    call: Any = ast.parse(state["chain"][at], mode="eval").body
    return as_json(**{word.arg: ast.literal_eval(word.value) for word in call.keywords})


def _last_old_epoch(state: dict[str, Any], chain: Node, ctx: Context) -> int:
    """Find the last epoch in the old order. That is the one in which the pass ends."""
    epoch: int = state["start"][0] if "start" in state else state["epoch"]
    if chain.traits.repeats or not chain.traits.indexed:
        return epoch
    return ElasticLayout(chain, ctx).last_epoch_of_pass(epoch, state.get("progress"))


def _old_reader(state: dict[str, Any], chain: Node) -> str | None:
    """Find the name of the old reader that gives the chain the checkpoint's data, if any."""
    for name, (version, old) in _OLD_READERS.items():
        if state["version"] <= version and data_of(rewrite(chain, old)) == state["data"]:
            return name
    return None


def _tar_without_links(stage: Node) -> Node:
    if not (isinstance(stage, Read) and stage.shards and stage.shards[0].path.endswith(".tar")):
        return stage
    indexes = indexes_of(stage.shards, always_scan=True, dotted_keys=False)
    indexes = [without_links(index) for index in indexes]
    known = {KEY, *(name for index in indexes for name in index.fields)}
    fields = [name for name in stage.dataset.columns if name in known]
    dataset = replace(dataset_of(indexes, fields, {}), identity=stage.dataset.identity)
    return replace(stage, dataset=dataset)


def _pack_with_all_rows(stage: Node) -> Node:
    """Restore the old `pack`, which crossed files, split long chats and kept unlabelled rows."""
    if not isinstance(stage, Pack):
        return stage
    layout = stage.layout.varied(stage.overflow, across_files=True)
    return replace(stage, layout=layout, unlabelled=stage.unlabelled[:0])


def _had_image_extension(path: str) -> bool:
    endings = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
    return path.lower().endswith(endings)


def _folder_of_fewer_images(stage: Node) -> Node:
    if not (isinstance(stage, Read) and isinstance(stage.dataset, ClassFolders)):
        return stage
    tree = replace(stage.dataset.tree, takes=_had_image_extension)
    try:
        return replace(stage, dataset=tree.open_classes())
    except DataError:  # release 0.1 refused this folder, so the checkpoint is of other data
        return stage


_OLD_READERS: dict[str, tuple[int, Callable[[Node], Node]]] = {
    "tar without links": (1, _tar_without_links),
    "pack with all rows": (2, _pack_with_all_rows),
    "image_folder with torchvision's extensions": (2, _folder_of_fewer_images),
}
"""Old readers by their stored name: the last checkpoint version that had each, and a rewrite."""
