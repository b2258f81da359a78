"""HDF5, TIFF and NIfTI files from the writers of h5py, tifffile and nibabel."""

import os

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr
from support.arrays import assert_reads, noise
from support.cli import main
from support.servers import file_server

import shardpipes as sp

CHUNKS = {"chunks": (2, 5, 9, 20)}


@pytest.mark.parametrize("userblock", [0, 512])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"dtype": ">f4"},
        CHUNKS,
        {**CHUNKS, "compression": "gzip", "shuffle": True, "fletcher32": True},
        {**CHUNKS, "compression": "lzf"},
        {**CHUNKS, "scaleoffset": 0},
        {"compression": "gzip", "chunks": (1, 11, 20, 31)},
    ],
    ids=str,
)
def test_hdf5_gives_what_h5py_gives(tmp_path, layout, userblock):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock) as file:
        array = file.create_dataset(
            "g/x", (3, 11, 20, 31), **{"dtype": "u2", **layout}, fillvalue=9
        )
        array[0] = noise((11, 20, 31))
        array[1, :5] = np.random.default_rng(0).integers(
            1 << 16, size=(5, 20, 31)
        )  # lzf skips these
        file.create_dataset("unwritten", (3, 11, 20, 31), "u1", fillvalue=4)
        expected = array[:]
    assert_reads(tmp_path / "a.h5", expected, (3, 4, 13), "g/x")
    assert (sp.open_dataset(tmp_path / "a.h5")[1]["unwritten"] == 4).all()


def episodes(path, lengths, prefix="data/demo_"):
    with h5py.File(path, "w") as file:
        for number, length in lengths.items():
            group = file.create_group(f"{prefix}{number}")
            group["action"] = 100 * number + np.arange(length)
            group.create_dataset(
                "obs/rgb", data=noise((length, 4, 4), "u1", number), compression="gzip"
            )
            group["task"] = f"pick {number}"
        file["mask/train"] = [b"demo_2"]


def test_windows_stay_in_the_groups_of_episodes(tmp_path):
    episodes(tmp_path / "a.hdf5", {10: 3, 2: 4, 3: 1})
    pipe = sp.list_shards(tmp_path).read_hdf5(window=sp.Window(3), name_field="name")
    batch = pipe.batch(8).peek()
    assert batch["action"].tolist() == [[200, 201, 202], [201, 202, 203], [1000, 1001, 1002]]
    assert batch["task"][2] == ["pick 10"] * 3 and batch["name"][2][0].endswith("data/demo_10")
    np.testing.assert_array_equal(batch["obs/rgb"][1], noise((4, 4, 4), "u1", 2)[1:])
    assert len(sp.list_shards(tmp_path).read_hdf5(window=sp.Window(3, within=[]))) == 6
    whole = sp.open_dataset(tmp_path, stacked=False, fields=["action", "task"])
    assert [(len(s["action"]), s["task"]) for s in whole] == [
        (4, "pick 2"),
        (1, "pick 3"),
        (3, "pick 10"),
    ]


def test_groups_by_pattern_and_a_file_for_each_episode(tmp_path):
    for number in range(2):
        episodes(tmp_path / f"{number}.h5", {number: 2}, "trials/n")
    runs = sp.open_dataset(tmp_path, groups="trials/*", window=sp.Window(2))
    assert [run["action"].tolist() for run in runs] == [[0, 1], [100, 101]]
    with pytest.raises(sp.UsageError, match=r"no group that matches.*trials"):
        sp.open_dataset(tmp_path, groups="runs/*")
    with pytest.raises(sp.DataError, match=r"1\.h5 has the arrays"):
        sp.open_dataset(tmp_path)


def test_netcdf_conventions(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["t2m"], file["time"], file["lat"] = np.array([[2, -1], [4, 6]], "i2"), [7, 8], [1, 2]
        file["t2m"].attrs.update(scale_factor=np.float32(0.5), _FillValue=np.int16(-1))
        for axis, name in enumerate(["time", "lat"]):
            file[name].make_scale(name)
            file["t2m"].dims[axis].attach_scale(file[name])
    assert sp.open_dataset(tmp_path).fields == ("t2m", "time")
    assert_reads(tmp_path, np.array([[1, np.nan], [2, 3]], "f4"), (1,), "t2m")


def test_hdf5_that_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        chunk = file.create_dataset("x", data=noise((2, 99)), chunks=(1, 99), compression="gzip")
        file["link"], start = h5py.ExternalLink("b.h5", "x"), chunk.id.get_chunk_info(1).byte_offset
        file.create_dataset("outside", (2,), "u1", external=[("b.bin", 0, 2)])
    for field, message in [("link", "links to the file"), ("outside", "in other files")]:
        with pytest.raises(sp.DataError, match=message):
            sp.open_dataset(path, fields=[field])
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff\xff", start + 20)
    with pytest.raises(sp.DataError, match=r"a\.h5, /x: chunk \[1, 0\]"):
        sp.open_dataset(path, fields=["x"])[1]
    os.truncate(path, 1000)
    with pytest.raises(sp.DataError, match=r"a\.h5 cannot be read"):
        sp.open_dataset(path)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((5, 40, 50), {}),
        ((5, 40, 50), {"byteorder": ">", "bigtiff": True}),
        (
            (5, 40, 50),
            {"byteorder": ">", "compression": "lzw", "predictor": True, "rowsperstrip": 7},
        ),
        ((5, 40, 50), {"compression": "zstd", "tile": (16, 32), "metadata": None}),
        ((5, 40, 50), {"tile": (16, 64)}),
        ((5, 1, 50), {"tile": (16, 16), "compression": "zlib"}),
        ((5, 40, 50), {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"}),
        ((2, 1, 5, 40, 50), {"compression": "packbits"}),
        ((2, 5, 40, 50), {"ome": True, "metadata": {"axes": "CZYX"}, "compression": "zlib"}),
        ((2, 5, 40, 50), {"imagej": True, "metadata": {"axes": "TZYX"}}),
        ((3, 40, 50), {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"}),
        ((40, 50, 3), {"photometric": "rgb", "compression": "jpeg", "tile": (16, 16)}),
    ],
    ids=str,
)
def test_tiff_gives_what_tifffile_gives(tmp_path, shape, layout):
    dtype = "u1" if layout.get("compression") == "jpeg" else "u2"
    tifffile.imwrite(path := tmp_path / "a.tif", noise(shape, dtype), **layout)
    assert_reads(path, [tifffile.imread(path)], (2, 1, 3))


def test_tiff_series_levels_and_channels(tmp_path):
    images = [noise((5, 2, 32, 32), seed=n) for n in range(2)]
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as tiff:
        for image in images:
            tiff.write(image, subifds=1, tile=(16, 16), metadata={"axes": "ZCYX"})
            tiff.write(image[..., ::2, ::2], subfiletype=1, tile=(16, 16))
    assert_reads(path, images, (3, 3))
    assert_reads(path, [images[1][..., ::2, ::2]], (3, 3), series=1, level=1)
    assert_reads(path, images[0], (3, 3), series=0, stacked=True)
    assert_reads(path, [i.swapaxes(0, 1) for i in images], (2, 3, 3), channels_first=True)
    assert sp.open_dataset(path, patch=(2, 3, 4))[0]["data"].shape == (2, 2, 3, 4)


@pytest.mark.parametrize(
    "layout", [{}, {"compression": "zlib"}, {"imagej": True}, {"metadata": None}], ids=str
)
def test_a_cut_tiff_is_refused(tmp_path, layout):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((9, 40, 50)), **layout)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(sp.DataError, match=r"a\.tif"):
        list(sp.open_dataset(path))


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("scaled", [False, True])
def test_nifti_gives_what_nibabel_gives(tmp_path, kind, name, scaled):
    image = kind(
        noise((11, 12, 13), "f8" if scaled else "i2") / 7 if scaled else noise((11, 12, 13), "i2"),
        None,
    )
    image.set_data_dtype("i2")
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"a note"))
    image.to_filename(path := tmp_path / name)
    assert_reads(path, [np.asarray(nibabel.load(path).dataobj)], (2, 3, 4))
    os.truncate(path, path.stat().st_size - 3)
    with pytest.raises(sp.DataError, match=rf"{name}.*cut short"):
        sp.open_dataset(path)[0]


def test_nifti_images_and_labels_of_any_size_and_type(tmp_path):
    images = [noise((9, 8, 7, 2), "i2"), noise((6, 9, 8, 2), "f4") / 2]
    for number, image in enumerate(images):
        nibabel.Nifti1Image(image, None).to_filename(tmp_path / f"im_{number}.nii.gz")
        nibabel.Nifti1Image(image[..., 1], None).to_filename(tmp_path / f"gt_{number}.nii")
    source = {"image": tmp_path / "im_*", "label": tmp_path / "gt_*"}
    batch = sp.list_shards(source).read_nifti(patch=sp.Patch((3, 4, 5), count=3)).batch(6).peek()
    assert batch["image"].shape == (6, 2, 3, 4, 5) and batch["image"].dtype == torch.float32
    assert torch.equal(batch["image"][:, 1], batch["label"])
    os.rename(tmp_path / "gt_1.nii", tmp_path / "gt_2.nii")
    with pytest.raises(sp.DataError, match="would be paired"):
        sp.open_dataset(source)


@pytest.fixture
def files(tmp_path):
    """One volume in each format, compressed."""
    values = noise((6, 20, 20))
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(4, 8, 8))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(4, 8, 8), scaleoffset=0)
    tifffile.imwrite(tmp_path / "a.tif", values, compression="zlib")
    nibabel.Nifti1Image(values, None).to_filename(tmp_path / "a.nii.gz")
    return values, ["a.zarr", "a.h5", "a.tif", "a.nii.gz"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same(tmp_path, files, start):
    patch = sp.Patch((2, 3, 4), count=4)
    parts = [sp.list_shards(tmp_path / name).read(stacked=False, patch=patch) for name in files[1]]
    pipe = sp.concat(parts).split_by_worker().batch(4)
    pipe.set_epoch(0)
    expected = [batch["data"] for batch in pipe]
    loader = pipe.loader(1 if start == "spawn" else 2, multiprocessing_context=start)
    assert all(torch.equal(a["data"], b) for a, b in zip(loader, expected, strict=True))


def test_all_are_read_from_a_server(tmp_path, files):
    with file_server(tmp_path) as server:
        for name in files[1]:
            assert_reads(f"{server.url}/{name}", [files[0]], (2, 3, 4), stacked=False)


def test_the_commands_know_them(tmp_path, files):
    for name in files[1]:
        source, out = str(tmp_path / name), str(tmp_path / f"{name}.paged")
        assert not any(main(words) for words in (["info", source], ["verify", source]))
        assert not main(["convert", "--file-per-sample", source, out])
        np.testing.assert_array_equal(sp.open_dataset(out)[0]["data"], files[0])
