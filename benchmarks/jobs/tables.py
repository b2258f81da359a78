"""Parquet and JSON Lines: token lists, nested values and texts."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import shardpipes as sp

from .. import synthetic
from .job import Contenders, Inputs, hugging_face, job, map_style, shuffled

BATCH, TABLE_BATCH = 64, 1024
GROUP_ROWS = 10_000


def texts(count: int) -> list[str]:
    """Texts of 10 to 200 words."""
    rng = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfwyp")
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 9, 5000)], "O")
    return [" ".join(rng.choice(words, size)) for size in rng.integers(10, 200, count)]


def token_lists(count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.integers(0, 50_000, size) for size in rng.integers(10, 400, count)]


def parquet(inputs: Inputs, name: str, columns: Callable[[int], dict[str, Any]]) -> Path:
    def write(folder: Path) -> None:
        table = pa.table(columns(inputs.count) | {"label": np.arange(inputs.count)})
        pq.write_table(table, folder / "0.parquet", row_group_size=GROUP_ROWS)

    return inputs.kept(name, write)


def jsonl(inputs: Inputs, name: str) -> Path:
    def write(folder: Path) -> None:
        rows = ({"text": text, "label": n} for n, text in enumerate(texts(inputs.count)))
        data = "".join(json.dumps(row) + "\n" for row in rows).encode()
        (folder / name).write_bytes(gzip.compress(data, 6) if name.endswith(".gz") else data)

    return inputs.kept(name.replace(".", "-"), write)


@job(10_000, "`pad_sequence`, from memory")
def pad(inputs: Inputs) -> Contenders:
    lists = token_lists(inputs.count)

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        rows = [torch.from_numpy(sample["ids"]) for sample in samples]
        return {
            "ids": pad_sequence(rows, batch_first=True),
            "ids_length": torch.tensor(list(map(len, rows))),
            "label": torch.tensor([sample["label"] for sample in samples]),
        }

    plain = map_style(
        len(lists), lambda i: {"ids": lists[i], "label": i}, BATCH, collate_fn=collate
    )
    folder = parquet(inputs, "tokens", lambda count: {"ids": lists})
    return Contenders(plain, shuffled(folder, "parquet").batch(BATCH, collate=sp.Pad()))


def listing(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {name: [sample[name] for sample in samples] for name in samples[0]}
    return batch | {"label": torch.tensor(batch["label"])}


@job(10_000, "`datasets`")
def nested_parquet(inputs: Inputs) -> Contenders:
    """Chats, as lists of messages."""

    def chats(count: int) -> dict[str, Any]:
        pairs = zip(said := texts(count), reversed(said), strict=True)
        turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
        return {"messages": [[{"role": r, "content": c} for r, c in each] for each in turns]}

    folder = parquet(inputs, "chats", chats)
    plain = DataLoader(hugging_face(folder, "parquet"), BATCH, shuffle=True, collate_fn=listing)
    return Contenders(plain.__iter__, shuffled(folder, "parquet").batch(BATCH))


@job(10_000, "`datasets`, converted beforehand")
def json_lines(inputs: Inputs) -> Contenders:
    folder = jsonl(inputs, "texts.jsonl")
    plain = DataLoader(hugging_face(folder, "json"), BATCH, shuffle=True)
    return Contenders(plain.__iter__, shuffled(folder, "jsonl").batch(BATCH))


@job(10_000, "`datasets`, converted beforehand")
def json_lines_gzip(inputs: Inputs) -> Contenders:
    folder = jsonl(inputs, "texts.jsonl.gz")
    plain = DataLoader(hugging_face(folder, "json"), BATCH, shuffle=True)
    ours = synthetic.chain(folder, "jsonl").shuffle(1000).batch(BATCH)
    return Contenders(plain.__iter__, ours)


@job(10_000, "`datasets`, converted beforehand")
def json_lines_gzip_indexed(inputs: Inputs) -> Contenders:
    ours = shuffled(jsonl(inputs, "texts.jsonl.gz"), "jsonl", index=True)
    return Contenders(json_lines_gzip(inputs).plain, ours.batch(BATCH))


@job(40_000, "a pyarrow loop")
def recommender(inputs: Inputs) -> Contenders:
    """Numbers with nulls, two categories, a timestamp and a list of ids, all to tensors."""

    def columns(count: int) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        offsets = np.append(0, rng.integers(0, 20, count).cumsum())
        return {
            "price": pa.array(rng.random(count, "f4"), mask=rng.random(count) < 0.1),
            "city": np.char.add("city ", rng.integers(0, 1000, count).astype(str)),
            "device": rng.choice(["phone", "tablet", "desktop"], count),
            "time": rng.integers(0, 10**12, count).astype("datetime64[ms]"),
            "history": pa.ListArray.from_arrays(offsets, rng.integers(0, 10**6, offsets[-1])),
        }

    file, rng = parquet(inputs, "clicks", columns) / "0.parquet", np.random.default_rng(0)
    known = {name: pq.read_table(file)[name].unique().sort() for name in ("city", "device")}

    def plain() -> Any:
        for group in pq.ParquetFile(file).iter_batches(50_000, use_threads=False):
            rows = group.take(rng.permutation(len(group)))
            history = rows["history"]
            arrays = {name: pc.index_in(rows[name], each) for name, each in known.items()}
            arrays |= {"price": rows["price"].fill_null(0), "time": rows["time"].cast("int64")}
            arrays |= {"label": rows["label"], "ids": history.values, "ends": history.offsets}
            tensors = {name: torch.tensor(each.to_numpy()) for name, each in arrays.items()}
            ids, ends = tensors.pop("ids"), tensors.pop("ends")
            for at in range(0, len(rows), TABLE_BATCH):
                batch = {name: each[at : at + TABLE_BATCH] for name, each in tensors.items()}
                own = ends[at : at + TABLE_BATCH + 1]
                yield batch | {"history": ids[own[0] : own[-1]], "history_offsets": own - own[0]}

    ours = shuffled(file, "parquet", fill_nulls=0, categories=list(known), timestamps="ms")
    return Contenders(plain, ours.batch(TABLE_BATCH, collate=sp.Jagged()))
