import os
import pickle
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from support.internals import set_limits
from support.npy import chunks, open_npy, take, values
from support.servers import file_server
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import DataError, UsageError, write_npy
from shardpipes.extend import ArrayColumn


def opened(path, **options):
    return open_npy({"data": path}, **options)


def assert_reads_as(dataset, expected, field="data"):
    assert len(dataset) == len(expected)
    ids = np.random.default_rng(0).integers(len(expected), size=2 * len(expected))
    lazy = take(pickle.loads(pickle.dumps(dataset)), ids)
    lazy.prefetch()
    for sample, wanted in zip(lazy, expected[ids], strict=True):
        if expected.ndim > 1:
            assert sample[field].flags.writeable
            assert sample[field].dtype == expected.dtype.newbyteorder("=")
        np.testing.assert_array_equal(sample[field], wanted)
    batch = lazy.slice(1, len(ids)).stack()[field]
    assert isinstance(batch, torch.Tensor) == (expected.dtype.kind in "biufc")
    np.testing.assert_array_equal(np.asarray(batch), expected[ids[1:]])


@pytest.fixture(params=["mapped", "ranges"])
def reads(request, monkeypatch):
    """Local files, and files that have no address, as remote ones."""
    if request.param == "ranges":
        monkeypatch.setenv("SHARDPIPES_ACCESS", "read")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (1,), (3, 4), (2, 0)])
@pytest.mark.parametrize("dtype", ["u1", "<f2", ">f8", ">u2", "?", "c8", ">c16", "<U3", "M8[D]"])
def test_uneven_chunks_give_what_numpy_gives(tmp_path, dtype, shape, order):
    array = values((11, *shape), dtype)
    assert_reads_as(open_npy({"data": chunks(tmp_path, array, [4, 0, 6, 1], order)}), array)


def test_ordinary_chunks_take_the_fast_path(tmp_path):
    dataset = open_npy({"data": chunks(tmp_path, values((9, 3)), [5, 4])})
    assert type(dataset.columns["data"]) is ArrayColumn
    assert dataset.describe(6).startswith(f"{dataset.shards[1].path}, sample 1 ")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(tmp_path, version):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, values((5, 2)), version)
    assert_reads_as(opened(tmp_path), values((5, 2)))


def test_header_from_python_2(tmp_path):
    np.save(tmp_path / "a.npy", values((5, 2)))
    data = (tmp_path / "a.npy").read_bytes()
    (tmp_path / "a.npy").write_bytes(data.replace(b"(5, 2), }  ", b"(5L, 2L), }"))
    assert_reads_as(opened(tmp_path), values((5, 2)))


def test_chunks_without_rows(tmp_path):
    np.save(tmp_path / "a.npy", np.array([]))
    assert len(opened(tmp_path)) == 0
    assert list(take(opened(tmp_path), [])) == []
    np.save(tmp_path / "b.npy", values((3, 2), "i2"))
    assert_reads_as(opened(tmp_path), values((3, 2), "i2"))


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_structured_dtypes_are_fields(tmp_path, shape):
    inner = [("x", ">f4"), ("größe", "i2", (2, 3))]
    array = np.zeros(shape, np.dtype([("id", "u1"), ("at", inner), ("λ", "S2")], align=True))
    array["id"], array["λ"] = values(shape, "u1"), values(shape, "S2")
    array["at"]["x"], array["at"]["größe"] = values(shape), values((*shape, 2, 3), "i2")
    write_npy(tmp_path / "a.npy", array)
    array, dataset = np.load(tmp_path / "a.npy"), opened(tmp_path)
    assert list(dataset.columns) == ["id", "at.x", "at.größe", "λ"]
    for name in ("id", "λ"):
        assert_reads_as(dataset, array[name], name)
    for name in ("x", "größe"):
        assert_reads_as(dataset, array["at"][name], f"at.{name}")


def test_npz_members_are_fields(tmp_path, reads):
    x, y = values((7, 3)), values((7,), "i8")
    np.savez(tmp_path / "a.npz", x=np.asfortranarray(x[:4]), y=y[:4])
    np.savez(tmp_path / "b.npz", y=y[4:], x=x[4:])
    assert_reads_as(opened(tmp_path), x, "x")
    assert_reads_as(opened(tmp_path), y, "y")
    both = open_npy({"p": tmp_path, "q": chunks(tmp_path / "q", y, [7])}, ["p.x", "q"])
    assert_reads_as(both, x, "p.x")


def test_fields_leave_unreadable_members_alone(tmp_path):
    np.savez(tmp_path / "a.npz", x=values((4, 2)), notes=np.array([{}]), mean=values((2,)))
    assert_reads_as(opened(tmp_path, fields=["x"]), values((4, 2)), "x")
    with pytest.raises(DataError, match=r"a\.npz, member notes\.npy, holds Python objects"):
        opened(tmp_path)
    with pytest.raises(UsageError, match="choose from 'mean', 'notes', 'x'"):
        opened(tmp_path, fields=["z"])


def test_headerless_tokens(tmp_path):
    tokens = values((60,), "u2")
    tokens[:24].tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    tokens[24:].tofile(tmp_path / "c.bin")
    assert_reads_as(opened(tmp_path, dtype="uint16"), tokens)
    assert_reads_as(opened(tmp_path, dtype=np.uint16, shape=(4, 3)), tokens.reshape(5, 4, 3))
    with pytest.raises(DataError, match=r"a\.bin has 48 bytes.*10-byte rows"):
        opened(tmp_path, dtype="uint16", shape=5)
    with pytest.raises(DataError, match=r"a\.bin does not start.*dtype="):
        opened(tmp_path)


def test_dtype_names_raw_bytes_but_converts_nothing(tmp_path):
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(3, 2)
    write_npy(tmp_path / "a.npy", tensor)
    batch = take(opened(tmp_path, dtype=ml_dtypes.bfloat16), [0, 1, 2]).stack()["data"]
    assert batch.dtype == torch.bfloat16 and torch.equal(batch, tensor)
    np.save(tmp_path / "a.npy", values((3,)))
    with pytest.raises(UsageError, match="holds float32, not int32"):
        opened(tmp_path, dtype="i4")


def test_aligned_fields_may_be_chunked_differently(tmp_path):
    x, y = values((10, 3)), values((10,), "i8")
    shards = {"x": chunks(tmp_path / "x", x, [3, 7]), "y": chunks(tmp_path / "y", y, [5, 1, 4])}
    assert_reads_as(open_npy(shards), x, "x")
    assert_reads_as(open_npy(shards), y, "y")
    with pytest.raises(DataError, match=r"'y' \(.*0\.npy and on\) has 6 samples, but 'x'.* 10"):
        open_npy({**shards, "y": shards["y"][:2]})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (4, 3, 2)])
def test_one_sample_a_file(tmp_path, shape, order):
    array = values((3, *shape))
    for number, sample in enumerate(array):
        np.save(tmp_path / f"{number}.npy", np.asarray(sample, order=order))
    assert_reads_as(opened(tmp_path, stacked=False), array)


def test_files_of_several_shapes_are_ragged(tmp_path):
    arrays = [values((length, 2), ">i4") for length in (3, 3, 0, 5)]
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    dataset = opened(tmp_path, stacked=False)
    for ids in ([3, 2, 0], [0, 1]):
        batch = take(dataset, ids).stack()["data"]
        assert isinstance(batch, list)
        assert [value.tolist() for value in batch] == [arrays[i].tolist() for i in ids]


def corner_of(patch, whole):
    """Check that `patch` is a box of `whole`, whose values are distinct, and return its corner."""
    corner = np.argwhere(whole == patch.flat[0])[0]
    box = tuple(slice(at, at + size) for at, size in zip(corner, patch.shape, strict=True))
    np.testing.assert_array_equal(patch, whole[box])
    return tuple(corner.tolist())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("patch", [(2, 3, 4), (3, 5, 6), (4, 2, 6), (4, 5, 6), (1, 1, 1)])
def test_aligned_fields_share_a_patch_and_every_place_is_drawn(tmp_path, patch, order):
    image, mask = values((5, 2, 4, 5, 6), ">f8"), values((5, 4, 5, 6), "i2")
    shards = {
        "image": chunks(tmp_path / "image", image, [2, 3], order),
        "mask": chunks(tmp_path / "mask", mask, [5]),
        "label": chunks(tmp_path / "label", np.arange(5), [5]),
    }
    room = np.prod(np.subtract((4, 5, 6), patch) + 1)
    ids = np.arange(10 * room) % 5
    lazy = take(open_npy(shards, patch=patch), ids)
    lazy.prefetch()
    batch, corners = lazy.stack(), set()
    assert batch["image"].shape == (len(ids), 2, *patch)
    for index, sample in enumerate(lazy):
        corner = corner_of(sample["mask"], mask[ids[index]])
        assert corner_of(sample["image"], image[ids[index]]) == (0, *corner)
        assert sample["label"] == ids[index]
        np.testing.assert_array_equal(batch["image"][index], sample["image"])
        corners.add(corner)
    assert len(corners) == room


@pytest.mark.parametrize("order", "CF")
def test_patches_of_files_that_differ_in_size(tmp_path, order, reads):
    volumes = [values(shape) for shape in [(4, 9, 5), (3, 4, 5), (50, 60, 70)]]
    for number, volume in enumerate(volumes):
        np.save(tmp_path / f"{number}.npy", np.asarray(volume, order=order))
    ids = [2, 0, 1, 2, 2]
    batch = take(opened(tmp_path, stacked=False, patch=(3, 4, 5)), ids).stack()["data"]
    assert batch.shape == (5, 3, 4, 5)
    for number, patch in zip(ids, batch.numpy(), strict=True):
        corner_of(patch, volumes[number])


def test_a_row_of_a_long_fortran_array_is_read_in_pieces(tmp_path, reads):
    array = values((100_000, 5))
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    np.testing.assert_array_equal(take(opened(tmp_path), [7]).stack()["data"], array[[7]])


def test_a_row_of_a_long_fortran_array_costs_a_grain_for_each_column(tmp_path):
    array = values((100_000, 5))
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    with file_server(tmp_path) as server:
        dataset = sp.open_dataset(f"{server.url}/a.npy", cache_dir=tmp_path / "cache")
        server.log.clear()
        np.testing.assert_array_equal(dataset[7]["data"], array[7])
        assert 0 < server.fetched() <= 5 * 8192


@pytest.mark.usefixtures("mapped")
def test_a_huge_file_costs_only_what_is_read(tmp_path):
    shape = (1200, 512, 512, 512)  # 600 GiB, sparse
    volumes = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f4", shape)
    del volumes
    tracemalloc.start()
    try:
        lazy = take(opened(tmp_path, patch=(16, 128, 16)), np.arange(5000) % 1200)
        batch = lazy.slice(1199, 1200).stack()["data"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "a.npy").unlink()
    assert batch.shape == (1, 16, 128, 16)
    assert peak < 4 << 20


def cut_short(path):
    np.save(path, values((4, 3)))
    os.truncate(path, path.stat().st_size - 1)


def compressed(path):
    with open(path, "wb") as file:
        np.savez_compressed(file, x=values((4, 3)))


def foreign_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.txt", "text")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: np.save(path, np.array([{}, []], object)), "Python objects"),
        (lambda path: np.save(path, values((4, 2))), r"\(4, 2\), but .*a\.npy"),
        (lambda path: np.save(path, values((4, 3), "i4")), r"int32.*a\.npy holds float32"),
        (lambda path: np.save(path, 1.0), "stacked=False"),
        (lambda path: np.save(path, np.zeros(2, [("x", "i4")])), r"fields \['x'\]"),
        (lambda path: path.touch(), "npy header"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff"), "limit"),
        (lambda path: path.write_bytes(b"\x93NUMPY\x04\x00\x00\x00\x00\x00"), "version 4.0"),
        (cut_short, "cut short"),
        (compressed, "compressed"),
        (foreign_zip, "without npy arrays"),
    ],
)
def test_bad_files_are_named(tmp_path, write, cause):
    np.save(tmp_path / "a.npy", values((4, 3)))
    write(tmp_path / "b.npy")
    with pytest.raises(DataError, match=rf"b\.npy.*{cause}"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"patch": (2, 2)}, "more axes"),
        ({"patch": (4,)}, r"does not fit: .*a\.npy"),
        ({"patch": (0,)}, "at least 1"),
        ({"patch": (1.5,)}, "whole number"),
        ({"shape": (3,)}, "give dtype="),
        ({"shape": (2,), "dtype": "f4"}, "leave shape= out"),
        ({"dtype": "tokens"}, "numpy type"),
        ({"dtype": object}, "no objects"),
        ({"stacked": "no"}, "stacked must be"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    np.save(tmp_path / "a.npy", values((4, 3)))
    with pytest.raises(UsageError, match=cause):
        opened(tmp_path, **options)


def test_patched_axes_must_agree(tmp_path):
    x, y = chunks(tmp_path / "x", values((2, 6)), [2]), chunks(tmp_path / "y", values((2, 5)), [2])
    with pytest.raises(DataError, match=r"y/0\.npy has samples of shape \(5,\), but .*x/0\.npy"):
        open_npy({"x": x, "y": y}, patch=(2,))


@pytest.mark.parametrize("order", "CF")
def test_a_file_cut_after_opening_is_an_error(tmp_path, order):
    dataset = open_npy({"data": chunks(tmp_path, values((4000, 3)), [4000], order)})
    take(dataset, [0]).stack()
    os.truncate(tmp_path / "0.npy", 128)
    with pytest.raises(DataError, match=r"0\.npy has changed"):
        take(dataset, [3999]).stack()


def test_identity_follows_content_not_place(tmp_path):
    def identity(folder, array):
        return open_npy({"data": chunks(tmp_path / folder, array, [500, 500])}).identity

    array = values((1000, 4))
    other = array.copy()
    other[-1] = 0
    assert identity("a", array) == identity("b", array) != identity("c", other)


@pytest.mark.parametrize(
    "array",
    [
        values((5, 3), ">f4"),
        values((40, 30, 20))[::2].T,
        values((0, 3)),
        values((3,), "M8[s]"),
        np.array("x" * 500),
    ],
)
def test_write_npy_aligns_data_and_numpy_loads_it(tmp_path, monkeypatch, array):
    set_limits(monkeypatch, npy_block_bytes=1000)
    write_npy(tmp_path / "new" / "a.npy", array)
    assert os.listdir(tmp_path / "new") == ["a.npy"]
    assert (tmp_path / "new" / "a.npy").stat().st_size == 4096 + array.nbytes
    np.testing.assert_array_equal(np.load(tmp_path / "new" / "a.npy"), array, strict=True)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(fd):
        raise OSError("no space left")

    write_npy(tmp_path / "a.npy", [1, 2])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        write_npy(tmp_path / "a.npy", [3])
    with pytest.raises(UsageError, match="objects"):
        write_npy(tmp_path / "a.npy", [{}])
    assert os.listdir(tmp_path) == ["a.npy"]
    assert np.load(tmp_path / "a.npy").tolist() == [1, 2]


def test_patches_are_new_each_epoch_and_the_same_on_any_number_of_workers(tmp_path):
    chunks(tmp_path, values((12, 2, 40, 40)), [5, 7])
    pipe = sp.list_shards(tmp_path).split_by_worker().read_npy(patch=(3, 3)).batch(4)

    def epoch(number, workers):
        pipe.set_epoch(number)
        loader = DataLoader(pipe, batch_size=None, num_workers=workers)
        return torch.cat([batch["data"] for batch in loader])

    assert torch.equal(epoch(0, 0), epoch(0, 2))
    assert not torch.equal(epoch(0, 0), epoch(1, 0))
