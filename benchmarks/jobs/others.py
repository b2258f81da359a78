"""More sources and shapes of data, each beside the usual code for it."""

import io
import json
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import shardpipes as sp

from .. import synthetic
from .job import Contenders, Inputs, hugging_face, job, map_style, shuffled
from .tables import BATCH, listing, parquet, texts, token_lists


def _padding(samples: list[dict[str, Any]]) -> dict[str, Any]:
    rows = [torch.as_tensor(sample["ids"]) for sample in samples]
    labels = torch.tensor([sample["label"] for sample in samples])
    return {"ids": pad_sequence(rows, batch_first=True), "label": labels}


@job(10_000, "`datasets`")
def text_with_nulls(inputs: Inputs) -> Contenders:
    def columns(count: int) -> dict[str, Any]:
        return {"text": [text if n % 10 else None for n, text in enumerate(texts(count))]}

    folder = parquet(inputs, "null-texts", columns)
    plain = DataLoader(hugging_face(folder, "parquet"), BATCH, shuffle=True, collate_fn=listing)
    return Contenders(plain.__iter__, shuffled(folder, "parquet").batch(BATCH))


@job(5_000, "map-style, from memory")
def embeddings(inputs: Inputs) -> Contenders:
    """768 floats in a Parquet column of lists, whose type does not say that they are alike."""
    x = np.random.default_rng(0).random((inputs.count, 768), "f4")
    folder = parquet(inputs, "embeddings", lambda count: {"x": list(x)})
    plain = map_style(inputs.count, lambda i: {"x": x[i], "label": i}, BATCH)
    return Contenders(plain, shuffled(folder, "parquet").batch(BATCH, collate=sp.Pad()))


@job(10_000, "map-style, from memory")
def parquet_map(inputs: Inputs) -> Contenders:
    """A function of each row of eight numbers and a short text."""
    table = np.random.default_rng(0).random((8, inputs.count))
    columns = {f"c{n}": values for n, values in enumerate(table)}
    columns["name"] = [f"user {n}" for n in range(inputs.count)]
    rows = pa.table(columns | {"label": range(inputs.count)}).to_pylist()

    def features(row: dict[str, Any]) -> dict[str, Any]:
        return {"x": row["c0"] * row["c7"], "n": len(row["name"]), "label": row["label"]}

    ours = shuffled(parquet(inputs, "rows", lambda count: columns), "parquet").map(features)
    return Contenders(map_style(len(rows), lambda i: features(rows[i]), BATCH), ours.batch(BATCH))


@job(10_000, "map-style, from memory")
def csv(inputs: Inputs) -> Contenders:
    """Eight numbers a row, in batches of 64."""
    table = np.random.default_rng(0).random((inputs.count, 8))

    def write(folder: Path) -> None:
        header = ",".join([*"abcdefgh", "label"])
        cells = np.column_stack([table, np.arange(inputs.count)])
        np.savetxt(folder / "0.csv", cells, ["%.6f"] * 8 + ["%d"], ",", header=header, comments="")

    plain = map_style(inputs.count, lambda i: {"x": table[i], "label": i}, BATCH)
    return Contenders(plain, shuffled(inputs.kept("csv", write) / "0.csv", "csv").batch(BATCH))


@job(10_000, "map-style, from memory")
def text_lines(inputs: Inputs) -> Contenders:
    lines = texts(inputs.count)
    folder = inputs.kept("lines", lambda folder: (folder / "0.txt").write_text("\n".join(lines)))
    plain = map_style(len(lines), lambda i: {"text": lines[i], "label": i}, BATCH)
    return Contenders(plain, shuffled(folder / "0.txt", "lines", index_field="label").batch(BATCH))


@job(5_000, "`datasets`, converted beforehand")
def json_tokens(inputs: Inputs) -> Contenders:
    def write(folder: Path) -> None:
        rows = (
            {"ids": ids.tolist(), "label": n} for n, ids in enumerate(token_lists(inputs.count))
        )
        (folder / "0.jsonl").write_text("\n".join(map(json.dumps, rows)))

    folder = inputs.kept("json-tokens", write)
    plain = DataLoader(hugging_face(folder, "json"), BATCH, shuffle=True, collate_fn=_padding)
    return Contenders(plain.__iter__, shuffled(folder, "jsonl").batch(BATCH, collate=sp.Pad()))


@job(10_000, "a sorting sampler, from memory")
def buckets(inputs: Inputs) -> Contenders:
    """Paged token lists, in padded batches of similar lengths."""
    lists, rng = token_lists(inputs.count), np.random.default_rng(0)
    samples = [{"ids": ids, "label": n} for n, ids in enumerate(lists)]
    lengths = np.array(list(map(len, lists)))

    def plain() -> Any:
        order = np.argsort(lengths + 10 * rng.random(len(lists)))
        batches = [order[at : at + BATCH].tolist() for at in range(0, len(order), BATCH)]
        return DataLoader(samples, batch_sampler=batches, collate_fn=_padding)

    stored = synthetic.chain(inputs.kept("paged-tokens", lambda out: sp.write_paged(samples, out)))
    return Contenders(plain, stored.bucket("ids", max_tokens=10**6, size=BATCH, collate=sp.Pad()))


@job(10_000, "map-style, from memory")
def data_frame(inputs: Inputs) -> Contenders:
    import pandas as pd

    table = np.random.default_rng(0).random((inputs.count, 8))
    frame = pd.DataFrame(table, columns=list("abcdefgh")).assign(label=range(inputs.count))
    plain = map_style(inputs.count, lambda i: {"x": table[i], "label": i}, BATCH)
    return Contenders(plain, sp.from_iterable(frame).shuffle_shards().batch(BATCH))


@job(3_000, "WebDataset")
def tar_json(inputs: Inputs) -> Contenders:
    """A caption, its metadata and a class, as three members of a tar."""
    import webdataset

    def write(folder: Path) -> None:
        with tarfile.open(folder / "0.tar", "w") as tar:
            for n, text in enumerate(texts(inputs.count)):
                members = {"txt": text, "json": json.dumps({"id": n, "url": "a"}), "label.cls": n}
                for ending, value in members.items():
                    member = tarfile.TarInfo(f"{n}.{ending}")
                    member.size = len(data := str(value).encode())
                    tar.addfile(member, io.BytesIO(data))

    def named(batch: dict[str, Any]) -> dict[str, Any]:
        return {"label": batch.pop("label.cls"), **batch}

    file = inputs.kept("tar", write) / "0.tar"
    samples = webdataset.WebDataset(str(file), shardshuffle=False).shuffle(1000).decode()
    ours = shuffled(file, "tar").decode().batch(BATCH).map(named)
    return Contenders(lambda: map(named, DataLoader(samples, BATCH)), ours)


@job(128, "torchvision")
def masks(inputs: Inputs) -> Contenders:
    """Photos with PNG masks, cropped alike."""
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    def sample(n: int) -> dict[str, Any]:
        photo = Image.open(inputs.photos[n % len(inputs.photos)]).convert("RGB")
        photo.thumbnail((500, 500))
        photo.save(jpeg := io.BytesIO(), "JPEG", quality=90)
        photo.convert("L").reduce(16).resize(photo.size, 0).point(lambda v: v // 32).save(
            png := io.BytesIO(), "PNG"
        )
        return {"image": jpeg.getvalue(), "mask": png.getvalue(), "label": n}

    name = f"masks-{inputs.photos[0].stem}"
    folder = inputs.kept(name, lambda out: sp.write_paged(map(sample, range(inputs.count)), out))
    files, crop = (
        list(sp.open_dataset(folder)),
        v2.Compose([v2.RandomResizedCrop(224), v2.ToImage()]),
    )

    def get(n: int) -> dict[str, Any]:
        image, mask = (Image.open(io.BytesIO(files[n][name])) for name in ("image", "mask"))
        return crop({"image": image, "mask": tv_tensors.Mask(mask), "label": n})

    ours = shuffled(folder).decode({"image": sp.RandomResizedCrop(224), "mask": sp.Mask("image")})
    return Contenders(map_style(inputs.count, get, BATCH), ours.batch(BATCH))


@job(128, "torchvision")
def validation_crop(inputs: Inputs) -> Contenders:
    """Loose JPEG files, resized to 256 and cropped to 224."""
    from torchvision.transforms import v2

    paths = [inputs.photos[n % len(inputs.photos)].resolve() for n in range(inputs.count)]
    crop = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])

    def get(n: int) -> dict[str, Any]:
        return {"image": crop(Image.open(paths[n]).convert("RGB")), "label": n}

    rows = "".join(f"{json.dumps({'file': str(p), 'label': n})}\n" for n, p in enumerate(paths))
    folder = inputs.kept(f"list-{paths[0].stem}", lambda out: (out / "0.jsonl").write_text(rows))
    ours = sp.file_list(folder / "0.jsonl").decode({"image": sp.CenterCrop(224, resize=256)})
    return Contenders(map_style(inputs.count, get, BATCH), ours.batch(BATCH))
