"""Small samples, 16 floats and a label, that pass through the user's own code."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

import shardpipes as sp

from .. import synthetic
from .job import Contenders, Inputs, MapStyle, hugging_face, job, map_style, shuffled

BATCH = 256
PLAIN = "map-style, from memory"
Sample = dict[str, Any]


def arrays(count: int) -> dict[str, np.ndarray]:
    return {"x": np.random.default_rng(0).random((count, 16), "f4"), "label": np.arange(count)}


def paged(inputs: Inputs) -> Path:
    return inputs.kept("small", lambda folder: sp.write_paged(arrays(inputs.count), folder))


def in_memory(count: int, fn: Any = None) -> MapStyle:
    x, label = arrays(count).values()
    if fn is None:
        return MapStyle(count, lambda i: {"x": x[i], "label": int(label[i])})
    return MapStyle(count, lambda i: fn({"x": x[i], "label": int(label[i])}))


def _beside_plain(inputs: Inputs, fn: Any, pipe: sp.Pipe) -> Contenders:
    plain = map_style(inputs.count, in_memory(inputs.count, fn).get, BATCH)
    return Contenders(plain, pipe.batch(BATCH))


@job(20_000, PLAIN)
def map_(inputs: Inputs) -> Contenders:
    def scale(sample: Sample) -> Sample:
        return {"x": sample["x"] * 2, "label": sample["label"]}

    return _beside_plain(inputs, scale, shuffled(paged(inputs)).map(scale))


@job(20_000, f"{PLAIN}, one generator")
def random_map(inputs: Inputs) -> Contenders:
    shared = np.random.default_rng(0)

    def jitter(sample: Sample, rng: np.random.Generator) -> Sample:
        return {"x": sample["x"] * rng.random(), "label": sample["label"]}

    pipe = shuffled(paged(inputs)).random_map(jitter)
    return _beside_plain(inputs, lambda sample: jitter(sample, shared), pipe)


@job(10_000, f"{PLAIN}, unseeded")
def seeded_torch(inputs: Inputs) -> Contenders:
    def noise(sample: Sample) -> Sample:
        return {"x": torch.from_numpy(sample["x"]) + torch.randn(16), "label": sample["label"]}

    return _beside_plain(inputs, noise, shuffled(paged(inputs)).map(noise))


@job(20_000, "the same dataset")
def own_dataset(inputs: Inputs) -> Contenders:
    source = sp.from_iterable(in_memory(inputs.count)).shuffle_shards()
    return _beside_plain(inputs, None, source.split_by_rank().split_by_worker())


@job(20_000, "WebDataset's filters, from memory")
def filter_shuffle(inputs: Inputs) -> Contenders:
    from webdataset import filters

    def keep(sample: Sample) -> bool:
        return sample["label"] % 4 > 0

    dataset = in_memory(inputs.count)

    def plain() -> Any:
        kept = filters.select(keep)(map(dataset.get, range(inputs.count)))
        return filters.batched(BATCH, default_collate)(filters.shuffle(1000)(kept))

    return Contenders(plain, synthetic.chain(paged(inputs)).filter(keep).shuffle(1000).batch(BATCH))


@job(2_000, "`datasets`")
def getitem(inputs: Inputs) -> Contenders:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def write(folder: Path) -> None:
        x, label = arrays(inputs.count).values()
        pq.write_table(pa.table({"x": list(x), "label": label}), folder / "0.parquet")

    theirs = hugging_face(inputs.kept("small-parquet", write), "parquet")
    ours = sp.open_dataset(paged(inputs))
    order = np.random.default_rng(0).permutation(inputs.count).tolist()
    return Contenders(lambda: (theirs[i] for i in order), lambda: (ours[i] for i in order))


@job(50_000, "a numpy loop, from memory")
def padded_windows(inputs: Inputs) -> Contenders:
    """Runs of 16 steps in episodes of 250, which repeat their episode's last step."""
    (x, label), steps = arrays(inputs.count).values(), np.arange(16)
    rng = np.random.default_rng(0)

    def plain() -> Any:
        order = rng.permutation(inputs.count)
        for at in range(0, len(order), BATCH):
            first = order[at : at + BATCH, None]
            last = first - first % synthetic.EPISODE + synthetic.EPISODE - 1
            ids = np.minimum(first + steps, last)
            batch = {"x": x[ids], "label": label[ids], "real": first + steps <= last}
            yield {name: torch.from_numpy(values) for name, values in batch.items()}

    episodes = np.arange(0, inputs.count, synthetic.EPISODE)
    window = sp.Window(16, within=episodes, edge="repeat", mask="real")
    return Contenders(plain, shuffled(paged(inputs), window=window).batch(BATCH))


@job(400, "a numpy loop, from memory")
def npy_patches(inputs: Inputs) -> Contenders:
    """Random 64³ patches of 8 float32 volumes of 128³."""
    volumes, labels, rng = np.ones((8, 128, 128, 128), "f4"), np.arange(8), np.random.default_rng(0)

    def write(folder: Path) -> None:
        np.save(folder / "x.npy", volumes)
        np.save(folder / "label.npy", labels)

    def plain() -> Any:
        for ids in (rng.permutation(inputs.count) % 8).reshape(-1, 4):
            batch = np.empty((4, 64, 64, 64), "f4")
            for out, n, (z, y, x) in zip(batch, ids, rng.integers(65, size=(4, 3)), strict=True):
                out[:] = volumes[n, z : z + 64, y : y + 64, x : x + 64]
            yield {"x": torch.from_numpy(batch), "label": torch.from_numpy(labels[ids])}

    folder = inputs.kept("volumes", write)
    source = {name: folder / f"{name}.npy" for name in ("x", "label")}
    patch = sp.Patch((64, 64, 64), count=inputs.count // 8)
    return Contenders(plain, shuffled(source, "npy", patch=patch).batch(4))
