"""Fresh files from the real FFCV, Streaming, WebDataset and DALI, read by them and by us."""

import decimal
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.internals import set_limits
from support.reading import is_indexed, shards_of

import shardpipes as sp
from shardpipes import write_tar

pytestmark = [pytest.mark.peers, pytest.mark.timeout(600)]

NUMBERS = [f"{kind}{bits}" for kind in ("uint", "int", "float") for bits in (16, 32, 64)]
NUMBERS += ["uint8", "int8"]


def picture(rng, height=None, width=None):
    """Smooth, so that two JPEG decoders agree closely."""
    size = width or int(rng.integers(16, 200)), height or int(rng.integers(16, 200))
    return Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize(size)


def encoded(image, format):
    image.save(out := io.BytesIO(), format)
    return out.getvalue()


def pixels(value):
    """Images as arrays, whether they come as files, Pillow images or lists of either."""
    if isinstance(value, list):
        return [pixels(item) for item in value]
    return np.asarray(Image.open(io.BytesIO(value)) if isinstance(value, bytes) else value)


def beton_row(n):
    rng = np.random.default_rng(n)
    return (
        np.asarray(picture(rng, 40, 56)),
        n - 5,
        np.asarray(picture(rng, 64, 48)),
        rng.integers(256, size=1 + n % 7, dtype=np.uint8),  # FFCV misreads what follows b""
        n / 3,
        {"n": n, "é": [None]},
        rng.normal(size=(30, 70)).astype(np.float32),
        torch.full((2, 3), n, dtype=torch.int16),
    )


@pytest.mark.parametrize("mode", ["raw", "jpg", "proportion"])
def test_ffcv(mode, tmp_path):
    from ffcv import DatasetWriter, Loader, fields
    from ffcv.pipeline.compiler import Compiler

    rows, path = [beton_row(n) for n in range(600)], str(tmp_path / "a.beton")
    schema = {
        "image": fields.RGBImageField(mode),
        "label": fields.IntField(),
        "second": fields.RGBImageField("jpg"),
        "blob": fields.BytesField(),
        "score": fields.FloatField(),
        "meta": fields.JSONField(),
        "array": fields.NDArrayField(np.dtype("float32"), (30, 70)),
        "tensor": fields.TorchTensorField(torch.int16, (2, 3)),
    }
    writer = DatasetWriter(path, schema, page_size=1 << 21, num_workers=3)
    writer.from_indexed_dataset(rows, chunksize=20)
    Compiler.set_enabled(False)
    pipelines = {name: [field.get_decoder_class()()] for name, field in schema.items()}
    loader = Loader(path, 1, num_workers=1, pipelines=pipelines | {"blob": None})
    for ours, theirs, row in zip(list(shards_of(path).read_beton()), loader, rows, strict=True):
        image, label, second, score, meta, array, tensor = (value[0] for value in theirs)
        for name, expected in (("image", image), ("second", second)):
            tolerance = 10 if isinstance(ours[name], bytes) else 0  # FFCV uses the fast DCT
            np.testing.assert_allclose(pixels(ours[name]).astype(int), expected, atol=tolerance)
        assert (ours["label"], ours["score"]) == (label.item(), score.item())
        assert ours["meta"] == fields.JSONField.unpack(meta)
        assert ours["blob"] == row[3].tobytes()
        np.testing.assert_array_equal(ours["array"], array, strict=True)
        np.testing.assert_array_equal(ours["tensor"], tensor, strict=True)


def mds_row(n):
    """A value for every encoding, under the encoding's name."""
    rng = np.random.default_rng(n)
    image = picture(rng, 8 + n % 3, 9)
    mode = ["RGB", "L", "RGBA", "I", "F", "1", "P"][n % 7]
    return {
        "bytes": rng.bytes(n % 5),
        "str": "é" * (n % 4),
        "int": n - 9,
        "json": {"n": [n]},
        "pkl": {n},
        "str_int": 10**30 + n,
        "str_float": n / 7,
        "str_decimal": decimal.Decimal(n) / 8,
        "ndarray": np.arange(n * 20 + 1).astype(NUMBERS[n % len(NUMBERS)]),
        "ndarray:int16": np.full((2, 1 + n % 3), n, np.int16),
        "ndarray:float16:2,3": np.full((2, 3), n, np.float16),
        "pil": image.convert(mode),
        "jpeg": image,
        "png": image,
        "jpeg_array": [encoded(image, "jpeg")] * (1 + n % 3),
        "jpegarray": [encoded(image, "jpeg")],
        **{f"list[{kind}]": [image] * (n % 3) for kind in ("pil", "jpeg", "png")},
        **dict.fromkeys(NUMBERS, n),
    }


@pytest.mark.parametrize("compression", [None, "br", "bz2", "gz", "snappy", "zstd:9"])
def test_streaming(compression, tmp_path):
    from streaming import MDSWriter
    from streaming.base.format import reader_from_json
    from streaming.base.format.mds.encodings import get_mds_encodings
    from streaming.base.util import merge_index

    columns = {name: name for name in mds_row(0)}
    assert get_mds_encodings() <= set(columns)
    for name, codec in (("ours", compression), ("theirs", None)):
        for part in range(2):
            options = {"compression": codec, "hashes": ["sha1", "xxh3_128"], "size_limit": 60_000}
            with MDSWriter(out=f"{tmp_path}/{name}/{part}", columns=columns, **options) as writer:
                for n in range(30 * part, 30 * part + 30):
                    writer.write(mds_row(n))
        indexes = [f"{tmp_path}/{name}/{part}/index.json" for part in range(2)]
        merge_index(indexes, f"{tmp_path}/{name}", keep_local=True)
    entries = json.loads((tmp_path / "theirs/index.json").read_text())["shards"]
    readers = [reader_from_json(f"{tmp_path}/theirs", None, entry) for entry in entries]
    expected = [reader[n] for reader in readers for n in range(len(reader))]

    shards = sp.list_shards(tmp_path / "ours", cache_dir=tmp_path / "cache")
    assert len(shards) > 2 and len(expected) == 60
    for ours, theirs in zip(list(shards.read_mds(allow_pickle=True)), expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in ours.items():
            as_plain = pixels if any(k in name for k in ("pil", "jpeg", "png")) else lambda v: v
            np.testing.assert_equal(as_plain(value), as_plain(theirs[name]), name)


def wds_row(n):
    rng = np.random.default_rng(n)
    key = ["", "./", "v1.0/", "雪 é/", "d" * 120 + "/"][n % 5] + str(n)
    optional = {"txt": f"é {n}"} if n % 3 else {}
    image = picture(rng)
    return optional | {
        "__key__": key,
        "JPG": image,
        "seg.png": image,
        "cls": n,
        "json": {"n": n},
        "npy": rng.normal(size=n % 4),
    }


def without_source(sample):
    return {k: v for k, v in sample.items() if k not in ("__url__", "__local_path__")}


@pytest.mark.parametrize("route", ["scanned", "streamed", "gzipped", "dali", "exported"])
def test_webdataset(route, tmp_path, monkeypatch):
    import webdataset

    pattern = f"{tmp_path}/%03d.tar" + ".gz" * (route == "gzipped")
    if route == "exported":
        write_tar(map(wds_row, range(50)), tmp_path, shard_bytes=200_000)
    else:
        with webdataset.ShardWriter(pattern, maxcount=20, verbose=0) as writer:
            for n in range(50):
                writer.write(wds_row(n))
    shards = sp.list_shards(tmp_path)
    if route == "dali":
        from wds2idx import IndexCreator

        set_limits(monkeypatch, tar_scan_budget=0)
        for shard in shards:
            with IndexCreator(shard.path, shard.path.removesuffix("tar") + "idx", False) as creator:
                creator.create_index()
    opened = shards.read_tar(index=route != "streamed" and "auto")
    assert is_indexed(opened) == (route not in ("streamed", "gzipped"))
    samples = list(opened)

    def theirs():
        return webdataset.WebDataset([shard.path for shard in shards], shardshuffle=False)

    assert len(samples) == 50
    assert samples == [without_source(sample) for sample in theirs()]
    for ours, expected in zip(opened.decode(), theirs().decode("rgb8"), strict=True):
        for name in ours.keys() - {"__key__"}:
            value = ours[name]
            if isinstance(value, torch.Tensor):
                value = value.permute(1, 2, 0).numpy()
            np.testing.assert_equal(value, expected[name], name)
