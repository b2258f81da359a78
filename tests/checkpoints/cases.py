"""The chains of the golden checkpoints, and the identities of their samples.

`record.py` ran these with the releases that wrote versions 2 and 3. A checkpoint holds its chain's
arguments and the names of its functions, so add cases, and change none.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import torch

import shardpipes as sp
from shardpipes.recipes import (
    chat,
    cifar,
    coco,
    hub_images,
    image_text,
    imagenet,
    latents,
    lerobot,
    segmentation,
    self_supervised,
    speech,
    tokens,
    video_clips,
    volumes,
)


@dataclass(frozen=True)
class Case:
    build: Callable[[], sp.Pipe]
    """Makes the pipe, in the folder of the golden datasets."""
    worlds: tuple[int, ...] = (1,)
    """The ranks of each job. Each job but the last takes a checkpoint, which the next restores.
    With one job, its own checkpoint is restored."""
    field: str | Callable = "id"
    """The field that tells samples apart, or a function from an item to such values."""
    workers: int | None = None
    """Take the `state_dict` of a StatefulDataLoader with this many workers instead."""


def as_rank(rank, world):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world))


def identities(case, items):
    found = []
    for item in items:
        value = case.field(item) if callable(case.field) else item[case.field]
        found += np.ravel(value).tolist()
    return [int(value) for value in found]


def stateful_loader(case):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(case.build(), batch_size=None, num_workers=case.workers)


def numbers(count=211, first=0):
    ids = range(first, first + count)
    return sp.from_iterable([{"id": n, "label": n % 7 % 3, "size": 1 + n * 7 % 12} for n in ids])


def paged(fields=("id",), **options):
    return sp.list_shards("paged").read_paged(list(fields), **options)


def split(pipe, **options):
    return pipe.split_by_rank(**options).split_by_worker()


def is_odd(sample):
    return sample["id"] % 2 == 1


def label_is_not_one(columns):
    return columns["label"] != 1


def twice(sample):
    return [sample, {"id": -sample["id"]}]


def every_other(samples):
    return (sample for n, sample in enumerate(samples) if n % 2)


def size_of(sample):
    return sample["size"]


def unchanged(sample):
    return sample


def with_noise(sample, rng):
    return {**sample, "noise": rng.random()}


def lines_of(shard):
    with shard.open() as file:
        yield from ({"id": int(line.split(b",")[0][7:])} for line in file)


class Counting:
    def __iter__(self):
        return ({"id": n} for n in range(101))


def _least(field):
    """The smallest value in each sample, for images and arrays that are filled with their id."""
    return lambda batch: torch.as_tensor(batch[field]).flatten(1).amin(1)


def _texts(batch):
    return list(map(int, batch["text"]))


CASES: dict[str, Case] = {}

# Readers. Each is (source, reader, identifying field).
READERS = {
    "paged": ("paged", lambda p: p.read_paged(["id"]), "id"),
    "paged, all fields": ("paged", lambda p: p.read_paged(), "id"),
    "parquet": ("parquet", lambda p: p.read_parquet(), "id"),
    "parquet, one field": ("parquet", lambda p: p.read_parquet(["id"]), "id"),
    "arrow": ("arrow", lambda p: p.read_arrow(), "id"),
    "mds": ("mds", lambda p: p.read_mds(["id"]), "id"),
    "mds, compressed": ("mds-gz", lambda p: p.read_mds(["id"]), "id"),
    "tar": ("tar/*.tar", lambda p: p.read_tar(["cls"], index=True, index_field="id"), "id"),
    "jsonl": ("jsonl/*.jsonl", lambda p: p.read_jsonl(["id"]), "id"),
    "npy": ("npy", lambda p: p.read_npy(index_field="id"), "id"),
    "beton": ("data.beton", lambda p: p.read_beton(["label"]), "label"),
    "tokens": ("flat.bin", lambda p: p.read_tokens("uint16", eos_id=0, index_field="id"), "id"),
    "megatron": ("megatron.bin", lambda p: p.read_tokens(index_field="id"), "id"),
}
# Orders. Each is (stages before the reader, stages after it, ranks).
ORDERS = {
    "shuffle_shards": (lambda p: p.shuffle_shards(), lambda p: p.batch(50), (1,)),
    "shuffle": (lambda p: p, lambda p: p.shuffle(700).batch(50), (1,)),
    "both, 2 ranks": (
        lambda p: split(p.shuffle_shards()),
        lambda p: p.shuffle(300).batch(50),
        (2,),
    ),
    "both after the reader, 2 to 3 ranks": (
        lambda p: p,
        lambda p: split(p.shuffle_shards()).shuffle(300).batch(50),
        (2, 3),
    ),
}


def _read(source, before, reader, after):
    return after(reader(before(sp.list_shards(source))))


def _opened(source, before, after):
    return after(before(source()))


for (name, (source, reader, field)), (order, stages) in product(READERS.items(), ORDERS.items()):
    before, after, worlds = stages
    CASES[f"{name}: {order}"] = Case(partial(_read, source, before, reader, after), worlds, field)

SOURCES = {
    "image_folder": (lambda: sp.image_folder("folders"), lambda b: list(map(int, b["image"]))),
    "file_list": (lambda: sp.file_list("folders.csv"), "label"),
    "lerobot 2.1": (lambda: lerobot.frames("lerobot-v2.1"), "index"),
    "lerobot 3.0": (lambda: lerobot.frames("lerobot-v3.0"), "index"),
    "list": (lambda: numbers(2500), "id"),
}
for (name, (source, field)), (order, stages) in product(SOURCES.items(), ORDERS.items()):
    before, after, worlds = stages
    CASES[f"{name}: {order}"] = Case(partial(_opened, source, before, after), worlds, field)


def _split(place, remainder, shards, shuffled):
    pipe = numbers().shuffle_shards(block=8) if shards else numbers()
    pipe = split(pipe, remainder=remainder) if place == "before" else pipe
    pipe = (pipe.shuffle(30) if shuffled else pipe).batch(7)
    return split(pipe, remainder=remainder) if place == "after" else pipe


for place, remainder, shards, shuffled, worlds in product(
    ["before", "after"], ["pad", "drop", "keep"], [False, True], [False, True], [(2,), (3,), (3, 2)]
):
    name = f"split {place} batch, {remainder}{', shuffle_shards' * shards}{', shuffle' * shuffled}"
    CASES[f"{name}: ranks {worlds}"] = Case(
        partial(_split, place, remainder, shards, shuffled), worlds
    )


def _inputs():
    return [numbers(150).shuffle_shards(block=4), numbers(47, 1000).shuffle(20)]


def _patches():
    shards = sp.list_shards("volumes/label.npy").shuffle_shards(block=1)
    return shards.read_npy(patch=(2, 2, 2), index_field="id")


def _documents():
    return split(sp.list_shards("megatron.bin").shuffle_shards(block=64)).read_tokens()


def _windows(**options):
    window = sp.Window(3, dilation=2, within="episode", **options)
    return split(sp.list_shards("paged").shuffle_shards()).read_paged(["id"], window=window)


def _shuffled(pipe, **options):
    return split(pipe.shuffle_shards(block=8), **options).shuffle(30).batch(7)


SIZES = np.array([1 + n * 7 % 12 for n in range(211)])
SCHEDULE = {0: [9, 1], 60: [1, 1], 200: [0, 1]}
# Each of these runs on 2 ranks, from 2 to 3 ranks, and from 3 to 2 to 3 ranks.
CHAINS = {
    "usual": lambda: _shuffled(numbers()),
    "usual, paged": lambda: split(paged().shuffle_shards()).shuffle(500).batch(64),
    "no batch": lambda: split(numbers().shuffle_shards(block=8)).shuffle(30),
    "drop_last": lambda: split(numbers().shuffle(300)).batch(8, drop_last=True),
    "mask": lambda: split(numbers(), mask="valid").batch(7),
    "mask, shuffled": lambda: _shuffled(numbers(), mask="valid"),
    "with_seed": lambda: _shuffled(numbers()).with_seed(5),
    "own seeds": lambda: split(numbers().shuffle_shards(seed=3)).shuffle(30, seed=4).batch(7),
    "two shuffles": lambda: split(numbers().shuffle(50)).shuffle(20).batch(7),
    "shuffled batches": lambda: split(numbers().batch(7).shuffle(10)),
    "maps": lambda: _shuffled(numbers().map(unchanged).random_map(with_noise)).prefetch(2),
    "unbatch": lambda: split(numbers().shuffle(50).batch(4).unbatch()).batch(7),
    "take": lambda: _shuffled(numbers().shuffle(300).take(150)),
    "limit_epoch, short": lambda: _shuffled(numbers()).limit_epoch(9),
    "limit_epoch, long": lambda: _shuffled(numbers()).limit_epoch(40),
    "limit_epoch of samples": lambda: split(numbers().shuffle(50).limit_epoch(130)).batch(7),
    "repeat": lambda: _shuffled(numbers(67).repeat(3)),
    "repeat after the split": lambda: split(numbers(67).shuffle(30)).repeat(3).batch(7),
    "repeat without end": lambda: split(numbers(67).shuffle(30)).repeat().batch(7).limit_epoch(20),
    "repeat_each": lambda: split(numbers(67).shuffle(30).repeat_each(3)).batch(7),
    "repeat_each after the split": lambda: split(numbers(67).shuffle(30)).repeat_each(3).batch(7),
    "repeat_each of patches": lambda: split(_patches().repeat_each(4)).shuffle(16).batch(3),
    "mix": lambda: split(sp.mix(_inputs())).batch(7),
    "mix, weighted": lambda: split(sp.mix(_inputs(), [2, 1])).shuffle(30).batch(7),
    "mix, until all": lambda: split(sp.mix(_inputs(), [1, 1], until="all")).batch(7),
    "mix, length": lambda: split(sp.mix(_inputs(), [1, 3], length=2500)).batch(50),
    "mix, schedule": lambda: split(sp.mix(_inputs(), SCHEDULE, length=301)).batch(7),
    "mix of split inputs": lambda: sp.mix([p.split_by_rank() for p in _inputs()], [2, 1]).batch(7),
    "mix of readers": lambda: split(
        sp.mix([paged().shuffle_shards(), sp.list_shards("parquet").read_parquet(["id"])], [2, 1])
    ).batch(50),
    "zip": lambda: _shuffled(sp.zip([numbers(), sp.from_iterable([{"other": 0}] * 211)])),
    "concat": lambda: _shuffled(sp.concat([numbers(100), numbers(57, 1000)])),
    "concat of shuffled": lambda: split(sp.concat(_inputs())).batch(7),
    "select": lambda: _shuffled(numbers().select(np.arange(200, 0, -2))),
    "where": lambda: _shuffled(numbers().where(label_is_not_one, fields=["label"])),
    "where, paged": lambda: split(
        paged(["id", "label"]).where(label_is_not_one, fields=["label"]).shuffle_shards()
    ).batch(50),
    "balance": lambda: split(numbers().balance("label", 150)).batch(7),
    "sample": lambda: split(numbers().sample(SIZES, 170)).shuffle(30).batch(7),
    "random_split": lambda: _shuffled(numbers().random_split([0.8, 0.2])[0]),
    "random_split, by": lambda: _shuffled(numbers().random_split([0.7, 0.3], by="size")[0]),
    "random_split, stratified": lambda: _shuffled(
        numbers().random_split([0.3, 0.7], stratify="label", seed=2)[1]
    ),
    "bucket by key": lambda: split(numbers().bucket("label", size=6)),
    "bucket by length": lambda: split(numbers().bucket(SIZES, max_tokens=40)),
    "windows": lambda: _windows().shuffle(300).batch(50),
    "windows, strided": lambda: _windows(stride=3, edge="repeat").batch(50),
    "windows, padded": lambda: _windows(pad_before=1, pad_after=2).shuffle(300).batch(50),
}


def _conversations():
    ids = [np.arange(100 * n, 100 * n + 3 + n * 7 % 29) for n in range(60)]
    talks = [{"input_ids": t, "labels": np.where(t > t[-3], t, -100)} for t in ids]
    return sp.from_iterable(talks)


PACKED = {
    "pack, long conversations": lambda: split(_conversations().pack(16)).shuffle(30).batch(2),
    "pack, truncated conversations": lambda: split(
        _conversations().pack(16, overflow="truncate")
    ).batch(2),
    "pack, best_fit": lambda: _documents().pack(128).shuffle(30).batch(8),
    "pack, concat": lambda: _documents().pack(128, mode="concat").batch(8),
    "pack, truncate": lambda: _documents().pack(10, overflow="truncate").batch(100),
    "pack before the split": lambda: split(
        sp.list_shards("flat.bin").read_tokens("uint16", eos_id=0).pack(128).shuffle_shards()
    ).batch(8),
}
for (name, build), worlds in product((CHAINS | PACKED).items(), [(2,), (2, 3), (3, 2, 3)]):
    CASES[f"{name}: ranks {worlds}"] = Case(build, worlds, "input_ids" if name in PACKED else "id")


def _lanes(remainder):
    pipe = split(numbers(1003).shuffle_shards(block=8), lanes=6, remainder=remainder)
    return pipe.shuffle(600).batch(24 // int(os.environ["WORLD_SIZE"]))


def _resized():
    pipe = split(numbers().shuffle_shards(block=8)).shuffle(30)
    return pipe.batch(3 + int(os.environ["WORLD_SIZE"]))


for remainder, worlds in product(["pad", "drop"], [(1,), (2,), (2, 3), (3, 1, 2)]):
    CASES[f"lanes, {remainder}: ranks {worlds}"] = Case(partial(_lanes, remainder), worlds)
CASES["another batch size"] = Case(_resized, (2, 3))


def _streamed(source):
    return split(sp.list_shards(source).shuffle_shards())


STREAMS = {
    "filter": lambda: split(numbers().shuffle_shards(block=8)).filter(is_odd).shuffle(20).batch(7),
    "flat_map": lambda: split(numbers()).flat_map(twice).shuffle(20).batch(7),
    "apply": lambda: split(numbers().shuffle(30)).apply(every_other).batch(7),
    "iterable": lambda: split(sp.from_iterable(Counting())).shuffle(20).batch(7),
    "batch_by_length": lambda: split(numbers()).batch_by_length(40, length=size_of, buffer_size=32),
    "limit_epoch": lambda: split(numbers()).filter(is_odd).shuffle(20).batch(7).limit_epoch(20),
    "mix": lambda: sp.mix([split(p).filter(is_odd) for p in _inputs()], [2, 1]).batch(5),
    "own reader": lambda: _streamed("jsonl/*.jsonl").flat_map(lines_of).shuffle(300).batch(50),
    "jsonl": lambda: _streamed("jsonl/*.jsonl").read_jsonl(index=False).shuffle(300).batch(50),
    "tar": lambda: _streamed("tar-gz").read_tar().shuffle(30).decode().batch(7),
}
for name, build in STREAMS.items():
    field = "cls" if name == "tar" else "id"
    CASES[f"stream, {name}: 1 rank"] = Case(build, (1,), field)
    CASES[f"stream, {name}: 2 ranks"] = Case(build, (2,), field)
    CASES[f"stream, {name}: state_dict"] = Case(build, (1,), field, workers=0)
for name in ("filter", "tar"):
    field = "cls" if name == "tar" else "id"
    CASES[f"stream, {name}: state_dict of workers"] = Case(STREAMS[name], (1,), field, workers=2)
for name in ("usual", "usual, paged", "mix, weighted", "limit_epoch, short", "bucket by length"):
    CASES[f"{name}: state_dict"] = Case(CHAINS[name], (2,), workers=0)
CASES["usual: state_dict of workers"] = Case(CHAINS["usual"], (1,), workers=2)

_CORPORA = ["flat.bin", "other.bin"]
_FLAT = {"length": 64, "dtype": "uint16"}
_VOLUMES = {"image": "volumes/image.npy", "label": "volumes/label.npy"}
_DELTAS = {"action": [0, 0.1]}
RECIPES = {
    "imagenet": (lambda: imagenet.train("photos", 3, size=8), "label"),
    "imagenet, timm": (lambda: imagenet.train("photos", 3, size=8, preset="timm"), "label"),
    "self_supervised": (
        lambda: self_supervised.train("photos", 3, views=self_supervised.simclr(16)),
        "label",
    ),
    "hub_images": (lambda: hub_images.train("photos.parquet", 3, size=8), "label"),
    "cifar": (lambda: cifar.train("cifar", 3), "label"),
    "image_text": (lambda: image_text.train("pairs/*.tar", 3, size=8), _texts),
    "image_text, buckets": (
        lambda: image_text.train("pairs/*.tar", 3, buckets=[(8, 16), (16, 8)]),
        _texts,
    ),
    "segmentation": (lambda: segmentation.train("pairs/*.tar", 3, size=8), _least("label")),
    "segmentation, val": (lambda: segmentation.val("pairs/*.tar", 3, size=24), _least("label")),
    "coco": (
        lambda: coco.train("coco", 3, size=16),
        lambda batch: [int(target["image_id"]) for target in batch["target"]],
    ),
    "latents": (lambda: latents.train("latents", 3, shapes={"z": (2, 2)}), _least("z")),
    "volumes": (lambda: volumes.train(_VOLUMES, 2, patch=(2, 2, 2)), _least("label")),
    "volumes, patches": (
        lambda: volumes.train(_VOLUMES, 3, patch=(2, 2, 2), patches=3, foreground=0.5),
        _least("label"),
    ),
    "video_clips, frames": (lambda: video_clips.train("frames", 3, size=8, frames=2), "id"),
    "video_clips, videos": (
        lambda: video_clips.train("videos/*.mp4", 2, size=8, frames=2),
        "episode",
    ),
    "lerobot": (lambda: lerobot.train("lerobot-v3.0", 20, delta_timestamps=_DELTAS), "index"),
    "lerobot, cameras": (lambda: lerobot.train("lerobot-cameras", 2), "index"),
    "speech": (lambda: speech.train("speech/*.tar", 3, rate=8000), _texts),
    "speech, seconds": (
        lambda: speech.train("speech/*.tar", 4, rate=8000, batch_seconds=0.2),
        _texts,
    ),
    "tokens": (lambda: tokens.train("flat.bin", 8, **_FLAT), "input"),
    "tokens, weights": (lambda: tokens.train(_CORPORA, 8, weights=[3, 1], **_FLAT), "input"),
    "tokens, schedule": (
        lambda: tokens.train(_CORPORA, 8, weights=SCHEDULE, sequences=300, **_FLAT),
        "input",
    ),
    "tokens, best_fit": (
        lambda: tokens.train("megatron.bin", 8, length=128, pack="best_fit"),
        "input_ids",
    ),
    "tokens, concat": (
        lambda: tokens.train("flat.bin", 8, pack="concat", eos_id=0, **_FLAT),
        "input_ids",
    ),
    "chat": (lambda: chat.train("chat", 4, length=32), "input_ids"),
}
for (name, (build, field)), worlds in product(RECIPES.items(), [(1,), (2,), (2, 3)]):
    CASES[f"recipe {name}: ranks {worlds}"] = Case(build, worlds, field)

VERSION_2 = list(CASES)


def _job():
    """Each job of the following cases has another number of ranks, and so other data."""
    return int(os.environ["WORLD_SIZE"])


def _files(folder, ending):
    return [f"{folder}/{n}.{ending}" for n in {2: (0, 1, 2), 3: (0, 2, 3), 1: (2, 3)}[_job()]]


def _changing_rows():
    rows = sp.list_shards(_files("parquet", "parquet")).shuffle_shards().read_parquet(["id"])
    return rows.select(np.arange(len(rows)) % 500 != 7) if _job() == 3 else rows


def _changing_documents(mode):
    documents = sp.list_shards("megatron.bin").shuffle_shards().read_tokens()
    kept = np.arange(len(documents)) % 100 >= {2: 0, 3: 1, 1: 3}[_job()]
    return documents.select(kept).pack(128, mode=mode, shift=True)


def _named(weighted, **options):
    inputs = {"a": numbers().shuffle(50), "b": numbers(300, 5000), "rows": _changing_rows()}
    weights = {2: {"a": 2, "rows": 5}, 3: {"b": 1, "rows": 3}, 1: {"a": 1, "b": 1, "rows": 9}}[
        _job()
    ]
    return sp.mix(
        {name: inputs[name] for name in weights}, weights if weighted else None, **options
    )


CHANGING = {
    "files": lambda: split(_changing_rows()).shuffle(300).batch(50),
    "files, repeated": lambda: split(_changing_rows().repeat(2)).batch(50),
    "files, limited": lambda: split(_changing_rows()).batch(50).limit_epoch(9),
    "pack, best_fit": lambda: split(_changing_documents("best_fit")).shuffle(30).batch(4),
    "pack, concat": lambda: split(_changing_documents("concat")).batch(4),
    "named mix": lambda: split(_named(False, source_field="of")).shuffle(30).batch(50),
    "named mix, weighted": lambda: split(_named(True)).batch(50),
    "named mix, until all": lambda: split(_named(True, until="all")).batch(50),
    "named mix, length": lambda: split(_named(True, length=3000)).batch(50),
    "split by key": lambda: split(
        sp.list_shards(_files("parquet", "parquet"), on_error="skip")
        .read_parquet(["id"])
        .random_split([0.7, 0.3], key="id")[0]
        .shuffle_shards()
    ).batch(50),
}


def _allowing(build):
    return build().allow_changes()


for (name, build), worlds in product(CHANGING.items(), [(2,), (2, 3), (2, 3, 1)]):
    field = "input_ids" if "pack" in name else "id"
    CASES[f"changing {name}: ranks {worlds}"] = Case(partial(_allowing, build), worlds, field)
