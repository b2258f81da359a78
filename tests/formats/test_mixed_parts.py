"""npy chunks and MDS partitions that are empty, or differ in ways that lose nothing."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from support.peer_writers import make_mds

import shardpipes as sp


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize(
    ("dtypes", "common"),
    [
        (["<i4", ">i4", "<i4"], "i4"),
        (["u2", "i8", "u2"], "i8"),
        (["u1", "i1"], "i2"),
        (["f2", ">f4"], "f4"),
        (["U2", "U5"], "U5"),
    ],
)
def test_npy_chunks_of_other_widths_and_byte_orders(dtypes, common, shape, tmp_path):
    whole = np.arange(4 * len(dtypes) * int(np.prod(shape))).reshape(-1, *shape).astype(common)
    for n, dtype in enumerate(dtypes):
        np.save(tmp_path / f"{n}.npy", whole[4 * n : 4 * n + 4].astype(dtype, order="CF"[n % 2]))
    pipe = sp.list_shards(tmp_path).read_npy(index_field="at")
    for sample in pipe:
        expected = whole[sample["at"]]
        np.testing.assert_array_equal(sample["data"], expected, strict=bool(shape))
    for batch in (*pipe.batch(4), *pipe.shuffle(100).batch(5)):
        data = batch["data"] if common == "U5" else batch["data"].numpy()
        np.testing.assert_array_equal(data, whole[batch["at"].numpy()], strict=common != "U5")


def test_windows_and_patches_cross_chunks_of_other_widths(tmp_path):
    whole = np.arange(6 * 16).reshape(6, 4, 4)
    np.save(tmp_path / "0.npy", whole[:3].astype("u1"))
    np.save(tmp_path / "1.npy", whole[3:])
    windows = sp.list_shards(tmp_path).read_npy(window=sp.Window(2, stride=2)).batch(3).peek()
    np.testing.assert_array_equal(windows["data"], whole.reshape(3, 2, 4, 4))
    patches = sp.list_shards(tmp_path).read_npy(patch=(2, 2)).batch(6).peek()["data"]
    assert (patches[:, 0, 0] // 16).tolist() == list(range(6))
    assert (patches - patches[:, :1, :1]).tolist() == [[[0, 1], [4, 5]]] * 6


@pytest.mark.parametrize("dtypes", [("i4", "f4"), ("u8", "i8"), ("?", "u1"), ("S2", "U2")])
def test_npy_chunks_of_other_kinds_are_refused(dtypes, tmp_path):
    for n, dtype in enumerate(dtypes):
        np.save(tmp_path / f"{n}.npy", np.ones(2, dtype))
    with pytest.raises(sp.DataError, match=r"1\.npy holds .*kind of dtype"):
        sp.list_shards(tmp_path).read_npy()


def test_an_empty_npy_chunk_has_no_say(tmp_path):
    np.save(tmp_path / "0.npy", np.array([]))
    np.savez(tmp_path / "1.npz", x=np.arange(2), y=np.arange(2))
    np.savez(tmp_path / "2.npz", x=np.array([]))
    assert list(sp.open_dataset(tmp_path)) == [{"x": 0, "y": 0}, {"x": 1, "y": 1}]
    np.save(tmp_path / "3.npy", np.ones((2, 3), "u2"))
    assert len(sp.open_dataset(tmp_path / "*.npy", dtype="u2", shape=(3,))) == 2


def test_mds_partitions_that_differ_harmlessly(tmp_path):
    image = io.BytesIO()
    Image.new("RGB", (2, 2)).save(image, "png")
    image = image.getvalue()
    parts = [
        ({"z": ("str", None)}, [[]]),
        ({"n": ("int32", 4), "i": ("png", None)}, [[(struct.pack("<i", 1), image)]]),
        ({"z": ("str", None)}, []),
        ({"i": ("jpeg:90", None), "n": ("int", 8)}, [[(image, struct.pack("<q", 1 << 40))]]),
    ]
    for n, (columns, shards) in enumerate(parts):
        make_mds(tmp_path / str(n), columns, shards, compression="gz" if n == 3 else None)
    for source in (tmp_path / "*/index.json", tmp_path / "*", tmp_path / "*/*"):
        pipe = sp.list_shards(source, cache_dir=tmp_path / ".cache").read_mds()
        assert list(pipe) == [{"n": 1, "i": image}, {"n": 1 << 40, "i": image}]
        assert [str(batch["n"].dtype) for batch in pipe.batch(1)] == ["torch.int64"] * 2
        assert pipe.decode().batch(2).peek()["i"][1].shape == (3, 2, 2)
    with pytest.raises(sp.DataError, match="lists no shards"):
        sp.list_shards(tmp_path / "2")


@pytest.mark.parametrize(
    "other", [{"x": ("float64", 8)}, {"x": ("bytes", None)}, {"y": ("int", 8)}]
)
def test_mds_columns_that_differ_must_be_left_out(other, tmp_path):
    for n, columns in enumerate([{"x": ("int", 8)}, other]):
        make_mds(tmp_path / str(n), {**columns, "t": ("str", None)}, [[(bytes(8), b"%d" % n)]])
    shards = sp.list_shards(tmp_path / "*")
    assert list(shards.read_mds(["t"])) == [{"t": "0"}, {"t": "1"}]
    with pytest.raises(sp.DataError, match=r"other columns.*'x' is .*fields="):
        shards.read_mds()


def test_an_mds_image_in_lab_is_converted(tmp_path):
    lab = Image.new("RGB", (2, 2), (200, 30, 40)).convert("LAB")
    value = struct.pack("<III", 2, 2, 3) + b"LAB" + lab.tobytes()
    make_mds(tmp_path, {"i": ("pil", None)}, [[(value,)]])
    np.testing.assert_allclose(sp.open_dataset(tmp_path)[0]["i"][0, 0], [200, 30, 40], atol=3)
