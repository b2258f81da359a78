"""Zarr and OME-Zarr stores from zarr's own writer."""

import json
import shutil
import tracemalloc

import numcodecs
import numpy as np
import pytest
import zarr
from support.arrays import assert_reads, box, edit_json, noise, write_image, write_plate
from support.servers import file_server
from support.storage import count_cache_entries
from zarr import codecs

import shardpipes as sp
from shardpipes.testing import check_laws

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

BLOCKS = numcodecs.Blosc("zstd", 1, 2, blocksize=256)
LAYOUTS = {
    "2 raw": {"zarr_format": 2, "compressors": None},
    "2 blosc": {"zarr_format": 2, "compressors": BLOCKS},
    "2 blosc, stored raw": {"zarr_format": 2, "compressors": numcodecs.Blosc(clevel=0)},
    "2 fortran": {"zarr_format": 2, "compressors": BLOCKS, "order": "F"},
    "2 nested": {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
    "2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib(), "filters": numcodecs.Shuffle(2)},
    "2 lz4": {"zarr_format": 2, "compressors": numcodecs.LZ4(), "filters": numcodecs.Delta("u2")},
    "2 bz2": {"zarr_format": 2, "compressors": numcodecs.BZ2()},
    "2 delta, blosc": {"zarr_format": 2, "compressors": BLOCKS, "filters": numcodecs.Delta("u2")},
    "3 zstd": {},
    "3 gzip": {"compressors": codecs.GzipCodec()},
    "3 crc": {"compressors": [codecs.BloscCodec(blocksize=256), codecs.Crc32cCodec()]},
    "3 big-endian": {"serializer": codecs.BytesCodec(endian="big")},
    "3 transposed": {"filters": codecs.TransposeCodec(order=(2, 0, 3, 1))},
    "3 sharded": {"shards": (2, 10, 18, 20), "compressors": codecs.BloscCodec(blocksize=256)},
    "3 index first": {"shards": {"shape": (4, 5, 9, 40), "index_location": "start"}},
}


def stored(path, values, **options):
    zarr.create_array(path, data=values, **options)
    return path


@pytest.mark.parametrize("cache_bytes", [None, 0])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_are_those_written(tmp_path, layout, cache_bytes, monkeypatch):
    if cache_bytes is not None:
        monkeypatch.setenv("SHARDPIPES_CACHE_BYTES", "0")
    values = noise((3, 11, 20, 31))
    values[:, 5:10, :9] = values[2] = 7  # such chunks are not written
    chunks = (1 if cache_bytes == 0 else 2, 5, 9, 20)
    path = stored(tmp_path / "a.zarr", values, chunks=chunks, fill_value=7, **LAYOUTS[layout])
    assert_reads(path, values, (3, 4, 13))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("f4", np.nan),
        (">f8", -np.inf),
        ("?", True),
        ("c8", 1 + 2j),
        ("i8", -(2**62) - 1),
        ("M8[s]", 5),
    ],
)
def test_chunks_that_are_absent_hold_the_fill(tmp_path, version, dtype, fill):
    fill = np.array(fill, dtype)[()]
    options = {"shape": (4, 3), "chunks": (1, 3), "dtype": dtype, "zarr_format": version}
    array = zarr.create_array(tmp_path / "a.zarr", fill_value=fill, **options)
    array[1] = np.arange(3).astype(dtype)
    assert_reads(tmp_path / "a.zarr", array[:], (2,))


@pytest.mark.parametrize("block", [128, 1000, 4096, 0])
def test_any_box_of_a_blosc_chunk(tmp_path, block):
    values = noise((1, 7, 33, 151))
    compressor = numcodecs.Blosc("zstd", 1, 1, blocksize=block)
    path = stored(
        tmp_path / "a.zarr", values, chunks=values.shape, zarr_format=2, compressors=compressor
    )
    for size in [(1, 1, 1), (2, 5, 7), (7, 1, 151), (3, 33, 1), (1, 2, 151)]:
        for corner in ([0, 0, 0], [3, 11, 70], [6, 32, 150]):  # one patch, so nothing is cached
            patch = sp.Patch(size, centers=[[corner]], origin="at")
            (item,) = sp.list_shards(path, cache_bytes=0).read_zarr(patch=patch)
            np.testing.assert_array_equal(item["data"], box(values[0], item["at"], size))


def test_only_the_blocks_under_a_patch_are_decoded(tmp_path):
    values = noise((1, 8, 64, 64))
    path = stored(
        tmp_path / "a.zarr", values, chunks=values.shape, zarr_format=2, compressors=BLOCKS
    )
    data = (path / "0.0.0.0").read_bytes()
    (path / "0.0.0.0").write_bytes(data[:-2000] + b"\xff" * 2000)
    patch = sp.Patch((2, 8, 8), centers=[[[1, 4, 4]]])
    assert (sp.open_dataset(path, patch=patch)[0]["data"] == values[0, :2, :8, :8]).all()
    with pytest.raises(sp.DataError, match=r"a\.zarr/0\.0\.0\.0"):
        sp.open_dataset(path)[0]


@pytest.mark.parametrize("layout", ["2 raw", "2 blosc", "2 zlib", "3 zstd", "3 gzip", "3 sharded"])
@pytest.mark.parametrize("keep", [0, 10, -1])
def test_a_cut_chunk_is_named(tmp_path, layout, keep):
    path = stored(
        tmp_path / "a.zarr", noise((2, 10, 18, 20)), chunks=(1, 5, 9, 20), **LAYOUTS[layout]
    )
    list(sp.open_dataset(path))
    chunk = max(file for file in path.rglob("0*") if file.is_file())
    chunk.write_bytes(chunk.read_bytes()[:keep])
    with pytest.raises(sp.DataError, match=str(chunk)):
        list(sp.open_dataset(path))


@pytest.mark.parametrize("layout", ["3 crc", "3 gzip", "2 zlib"])
def test_checksums_cover_what_a_patch_leaves_out(tmp_path, layout):
    path = stored(
        tmp_path / "a.zarr", noise((1, 9, 9, 90)), chunks=(1, 9, 9, 90), **LAYOUTS[layout]
    )
    (chunk,) = (file for file in path.rglob("0*") if file.is_file())
    data = bytearray(chunk.read_bytes())
    data[-30] ^= 1
    chunk.write_bytes(data)
    with pytest.raises(sp.DataError, match="damaged"):
        sp.open_dataset(path, patch=sp.Patch((1, 1, 1), centers=[[[0, 0, 0]]]))[0]


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("layout", ["3 zstd", "2 zlib", "2 blosc"])
def test_a_large_chunk_is_never_in_memory(tmp_path, layout, count):
    values = np.resize(noise(100_003), (1, 24, 1024, 1024))
    options = LAYOUTS[layout] | {"2 blosc": {"compressors": numcodecs.Blosc()}}.get(layout, {})
    if layout == "2 zlib":
        values[:, :, 64:], options["compressors"] = 3, numcodecs.Zlib(1)
    path = stored(tmp_path / "a.zarr", values, chunks=values.shape, **options)
    patch = sp.Patch((4, 1000, 8), count=count, origin="at")
    shards = sp.list_shards(
        path, cache_dir=tmp_path / "cache", cache_bytes=None if count > 1 else 0
    )
    tracemalloc.start()
    items = list(shards.read_zarr(patch=patch))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * values.nbytes
    for item in items:
        np.testing.assert_array_equal(item["data"], box(values[0], item["at"], patch.size))


def test_a_rewritten_chunk_is_not_served_from_the_cache(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=np.arange(100), chunks=(50,))
    old = sp.list_shards(tmp_path / "a.zarr").read_zarr()
    assert [s["data"] for s in old] == list(range(100))
    state = old.checkpoint(0, 1)
    array[70] = -1
    new = sp.list_shards(tmp_path / "a.zarr").read_zarr()
    assert [s["data"] for s in new] == array[:].tolist()
    with pytest.raises(sp.UsageError, match="other data"):
        new.restore(state)


def test_a_store_that_vanishes_is_no_fill(tmp_path):
    dataset = sp.open_dataset(stored(tmp_path / "a.zarr", noise((2, 3)), chunks=(1, 3)))
    shutil.rmtree(tmp_path / "a.zarr")
    with pytest.raises(sp.DataError, match="is gone"):
        dataset[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compressor": {"id": "pickle"}}, "codec 'pickle'"),
        ({"filters": [{"id": "vlen-utf8"}], "dtype": "|O"}, "vlen-utf8"),
        ({"dtype": "|O"}, "objects"),
        ({"chunks": [0, 1]}, "impossible"),
        ({"chunks": [1 << 20, 1 << 20]}, "limit is 2 GiB"),
        ({"shape": [1 << 40, 1 << 40]}, r"2\*\*60"),
        ({"dimension_separator": "/../"}, "separator"),
    ],
)
def test_metadata_that_is_refused(tmp_path, changes, message):
    path = stored(tmp_path / "a.zarr", noise((2, 3)), zarr_format=2)
    edit_json(path / ".zarray", **changes)
    with pytest.raises(sp.DataError, match=rf"a\.zarr.*{message}"):
        sp.open_dataset(path)


@pytest.mark.parametrize("version", [2, 3])
def test_a_replay_buffer_has_fields_and_episodes(tmp_path, version):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=version)
    group["data/action"], group["data/img"] = np.arange(7), noise((7, 4, 4, 3), "u1")
    group["meta/episode_ends"] = np.array([3, 7])
    runs = sp.open_dataset(tmp_path, window=sp.Window(3))
    assert runs.fields == ("data/action", "data/img")
    assert [run["data/action"].tolist() for run in runs] == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]
    np.testing.assert_array_equal(runs[2]["data/img"], group["data/img"][4:])
    with pytest.raises(sp.UsageError, match=r"no field 'img'.*data/img"):
        sp.open_dataset(tmp_path, fields=["img"])


def test_packed_variables_are_unpacked_and_coordinates_left_out(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=2)
    packed = np.array([[2, -1], [4, 6]], "i2")
    attributes = {"_ARRAY_DIMENSIONS": ["time", "lat"], "scale_factor": 0.5, "add_offset": 10}
    group.create_array("t2m", data=packed, fill_value=-1, attributes=attributes)
    group.create_array("lat", data=np.ones(2), attributes={"_ARRAY_DIMENSIONS": ["lat"]})
    assert sp.open_dataset(tmp_path).fields == ("t2m",)
    assert_reads(tmp_path, np.array([[11, np.nan], [12, 13]]), (1,), "t2m")
    assert_reads(tmp_path, packed, (1,), "t2m", mask_and_scale=False)


@pytest.mark.parametrize("version", [2, 3])
def test_a_plate_gives_each_position_at_each_time(tmp_path, version):
    images = {"B/2/0": noise((2, 3, 4, 8, 10)), "B/2/x": noise((2, 3, 4, 8, 10), seed=1)}
    images["A/7/0"] = noise((3, 3, 4, 8, 10), seed=2)
    mask, path = noise((4, 8, 10), "u1", 3), tmp_path / "plate.ome.zarr"
    options = {"channels": ["DAPI", "GFP", "Phase"], "chunks": (1, 2, 3, 4, 4)}
    write_plate(path, images, version, labels={"nuclei": (mask, "zyx")}, **options)
    expected = np.concatenate(list(images.values()))
    assert_reads(path, expected, (2, 3, 5), "image")
    assert_reads(path, [mask] * 7, (2, 3, 5), "nuclei")
    half = expected[:, [2, 0], :, ::2, ::2]
    assert_reads(path, half, (2, 3, 5), "image", level=1, channels=["Phase", 0], fields=["image"])
    assert_reads(path, list(images.values()), (2, 3, 5), "image", stacked=False)
    assert_reads(path / "B" / "2", expected[:4], (2, 3, 5), "image")
    runs = sp.open_dataset(path, fields=["name"], name_field="name", window=sp.Window(2))
    assert [run["name"][1][-5:] for run in runs] == ["B/2/0", "B/2/x", "A/7/0", "A/7/0"]
    for options, message in [
        ({"channels": ["RFP"]}, "choose from.*DAPI"),
        ({"level": 2}, "has 2 levels"),
        ({"fields": ["cells"]}, "choose from.*nuclei"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            sp.open_dataset(path, **options)


def test_an_image_without_time_is_one_sample(tmp_path):
    image = noise((2, 8, 10))
    write_image(zarr.open_group(tmp_path / "a.zarr"), image, "cyx")
    assert_reads(tmp_path / "a.zarr", [image], (3, 5), "image")


def test_a_remembered_plate_notices_changes(tmp_path):
    path = tmp_path / "plate.zarr"
    write_plate(path, {"A/1/0": noise((1, 1, 1, 2, 2))})
    for number in range(1, 300):
        shutil.copytree(path / "A/1/0", path / f"A/1/{number}")
    edit_json(path / "A/1/.zattrs", well={"images": [{"path": str(n)} for n in range(300)]})
    assert len(sp.open_dataset(path)) == len(list(sp.open_dataset(path))) == 300
    zarr.open_array(path / "A/1/101/full").append(noise((1, 1, 1, 2, 2)))
    with pytest.raises(sp.DataError, match="A/1/101 or its well has changed"):
        list(sp.open_dataset(path))
    assert len(sp.open_dataset(path)) == 301


def test_a_plate_cannot_lead_out_of_its_folder(tmp_path):
    write_plate(tmp_path / "a.zarr", {"A/1/0": noise((1, 1, 1, 2, 2))})
    (tmp_path / "a.zarr/.zattrs").write_text(json.dumps({"plate": {"wells": [{"path": "../b"}]}}))
    with pytest.raises(sp.DataError, match="not a path inside"):
        sp.open_dataset(tmp_path / "a.zarr")


def test_on_a_server_only_404_is_fill(tmp_path):
    values = noise((3, 8, 8))
    values[1] = 0
    group = zarr.open_group(tmp_path / "a.zarr")
    group.create_array("x", data=values, chunks=(1, 8, 8), compressors=codecs.BloscCodec())
    zarr.consolidate_metadata(tmp_path / "a.zarr")
    with file_server(tmp_path) as server:
        url = f"{server.url}/a.zarr"
        assert_reads(url, values, (2, 2), "x")
        for fault in (403, 503, (200, {"Content-Type": "text/html"})):
            dataset = sp.open_dataset(url, storage_options={"retry_config": {"max_retries": 0}})
            server.fault = lambda method, path, fault=fault: fault if "c/2" in path else None
            with pytest.raises(sp.PipeError, match="c/2/0/0"):
                dataset[2]


@pytest.mark.parametrize("layout", ["2 blosc", "3 sharded", "3 zstd"])
def test_patches_keep_the_laws(tmp_path, layout):
    stored(tmp_path / "a.zarr", noise((4, 10, 18, 20)), chunks=(1, 5, 9, 20), **LAYOUTS[layout])
    shards = sp.list_shards(tmp_path).shuffle_shards().split_by_rank().split_by_worker()
    pipe = shards.read_zarr(patch=sp.Patch((2, 3, 4), count=6, origin="at")).shuffle(16).batch(4)
    check_laws(pipe, num_workers=2 if layout == "3 zstd" else 0)


def test_write_paged_takes_a_zarr_array(tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=noise((20, 4, 8)))
    sp.write_paged({"t": array}, tmp_path / "direct")
    sp.write_paged(sp.list_shards(tmp_path / "a.zarr").read_zarr(), tmp_path / "piped")
    assert_reads(tmp_path / "direct", array[:], (2, 3), "t")
    assert_reads(tmp_path / "piped", array[:], (2, 3))


@pytest.mark.parametrize(("cache_bytes", "least", "most"), [(64 << 20, 40, 40), (5 << 20, 5, 80)])
def test_chunks_are_cached_once_unless_they_do_not_stay(
    tmp_path, monkeypatch, cache_bytes, least, most
):
    values = np.arange(40, dtype="u1")[:, None, None] + np.zeros((1024, 1024), "u1")
    path = stored(tmp_path / "a.zarr", values, chunks=(1, 1024, 1024))
    made = count_cache_entries(monkeypatch)
    shards = sp.list_shards(path, cache_dir=tmp_path / "cache", cache_bytes=cache_bytes)
    pipe = shards.shuffle_shards(block=1).read_zarr(
        patch=sp.Patch((2, 2), count=8), index_field="id"
    )
    assert all((item["data"] == item["id"]).all() for item in pipe)
    assert least <= made.value <= most


def test_a_link_is_followed_and_a_broken_one_is_no_fill(tmp_path):
    path = stored(tmp_path / "a.zarr", np.array([[1], [2]]), chunks=(1, 1))
    (path / "c/1/0").rename(tmp_path / "content")
    (path / "c/1/0").symlink_to(tmp_path / "content")
    dataset = sp.open_dataset(path)
    assert dataset[1]["data"].tolist() == [2]
    (tmp_path / "content").unlink()
    with pytest.raises(sp.DataError, match="c/1/0 cannot be read"):
        dataset[1]


def test_patches_are_chosen_by_a_field_that_is_not_read(tmp_path):
    group = zarr.open_group(tmp_path)
    group["image"], group["dose"] = noise((3, 4, 4)), np.array([5, 6, 5], "f4")
    pipe = sp.list_shards(tmp_path).read_zarr(["image"], patch=sp.Patch((2, 2), count=2))
    assert pipe.column("dose").tolist() == [5, 5, 6, 6, 5, 5]
