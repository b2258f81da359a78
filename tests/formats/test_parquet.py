"""Parquet and Arrow files give pyarrow's values."""

import datetime
import decimal
import io
import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.cli import main
from support.internals import dataset_of, set_limits
from support.servers import file_server, s3_options
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import DataError, UsageError
from shardpipes.testing import check_laws

ROWS = 60


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def every_type():
    def column(make, type=None, null=0):
        return pa.array([None if null and n % null == 3 else make(n) for n in range(ROWS)], type)

    columns = {
        "i8": column(lambda n: -n, pa.int8()),
        "u64": column(lambda n: 2**63 + n, pa.uint64()),
        "f32": column(lambda n: n / 3, pa.float32()),
        "flag": column(lambda n: n % 3 == 0),
        "a.b": column(int, pa.int32(), null=50),
        "text": column(lambda n: "é" * n, null=7),
        "blob": column(lambda n: bytes([n]) * (2000 + n)),
        "holes": column(lambda n: bytes([n]) * 2000, null=50),
        "ids": column(lambda n: list(range(n % 5)), pa.list_(pa.int16()), null=9),
        "gaps": column(lambda n: [n, None]),
        "pair": column(lambda n: [[n, 1], [2, 3]], pa.list_(pa.list_(pa.float32(), 2), 2)),
        "a": column(lambda n: {"b": n, "c": [str(n)]}, null=5),
        "map": column(lambda n: [("k", n)], pa.map_(pa.string(), pa.int8())),
        "word": column(lambda n: "xyz"[n % 3]).dictionary_encode(),
        "at": column(lambda n: datetime.datetime(2020, 1, 1, 0, n)),
        "price": column(lambda n: decimal.Decimal(n) / 4, pa.decimal128(9, 2)),
        "nothing": pa.nulls(ROWS),
    }
    return pa.table(columns)


def write_ipc(new, compression=None):
    def write(table, path):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with new(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=25)

    return write


def write_parquet(**options):
    return lambda table, path: pq.write_table(table, path, row_group_size=25, **options)


PLAIN = {"compression": "none", "use_dictionary": False}
WRITERS = {
    "snappy.parquet": write_parquet(),
    "plain.parquet": write_parquet(**PLAIN, write_page_checksum=True),
    "v2.parquet": write_parquet(
        **PLAIN, data_page_version="2.0", write_batch_size=4, data_page_size=1
    ),
    "file.arrow": write_ipc(pa.ipc.new_file),
    "stream.arrow": write_ipc(pa.ipc.new_stream),
    "lz4.feather": write_ipc(pa.ipc.new_file, "lz4"),
    "zstd.arrows": write_ipc(pa.ipc.new_stream, "zstd"),
}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value


def read(path, *fields):
    return sp.list_shards(path).read(
        "parquet" if ".parquet" in str(path) else "arrow", fields or None
    )


def assert_gives(pipe, table):
    assert plain(list(pipe)) == table.to_pylist()
    assert plain(pipe.batch(len(table)).peek()) == table.to_pydict()


@pytest.mark.parametrize("name", WRITERS)
def test_every_type_has_pyarrows_values(tmp_path, name):
    for number, table in enumerate([every_type(), every_type().drop_columns("word")]):
        WRITERS[name](table, path := tmp_path / f"{number}{name}")
        assert_gives(read(path), table)
    batch = read(path).batch(3).peek()
    dtypes = [batch[name].dtype for name in ("i8", "f32", "flag", "pair")]
    assert dtypes == [torch.int8, torch.float32, torch.bool, torch.float32]
    assert batch["ids"][2].dtype == torch.int16
    dataset = sp.open_dataset(path, fields=["ids", "a.b"])
    assert plain(dataset[[59, 3]]) == table.select(["ids", "a.b"]).take([59, 3]).to_pylist()
    lengths = dataset_of(read(path)).columns["ids"].lengths(np.arange(ROWS)[::-1])
    assert lengths.tolist() == [len(ids or ()) for ids in table["ids"].to_pylist()[::-1]]


@pytest.mark.parametrize("name", ["plain.parquet", "stream.arrow"])
def test_the_laws_hold(tmp_path, name):
    table = every_type().select(["i8", "f32", "text", "blob", "pair", "ids"])
    for number, part in enumerate([table[:7], table[:0], table[7:]]):
        WRITERS[name](part, tmp_path / f"{number}{name}")
    check_laws(read(tmp_path / f"*{name}").shuffle_shards().shuffle(20).batch(4))


def test_a_row_group_is_unpacked_in_pieces(tmp_path, monkeypatch):
    set_limits(monkeypatch, parquet_piece_bytes=100, parquet_block_rows=4, parquet_large_bytes=0)
    WRITERS["snappy.parquet"](every_type(), tmp_path / "a.parquet")
    assert_gives(read(tmp_path / "a.parquet"), every_type())


@pytest.mark.parametrize("name", ["snappy.parquet", "lz4.feather"])
@pytest.mark.parametrize("batch", [1, 7, ROWS])
def test_many_columns_of_numbers_in_any_order(tmp_path, name, batch):
    rng, types = np.random.default_rng(0), ["?", "i1", "f2", "f4", "u4", "f8"]
    columns = {f"x{n}": rng.integers(100, size=ROWS).astype(types[n % 6]) for n in range(70)}
    nulls = {"x0": [3], "x4": [26, 27], "x69": range(ROWS)}
    masks = {name: np.isin(range(ROWS), nulls.get(name, [])) for name in columns}
    table = pa.table({n: pa.array(c, mask=masks[n]) for n, c in columns.items()})
    WRITERS[name](table := table.append_column("id", [np.arange(ROWS)]), tmp_path / name)
    for fields in (table.column_names, ["x64", "id", "x4", "x3"]):
        for found in read(tmp_path / name, *fields).shuffle(ROWS).batch(batch):
            expected = table.select(fields).take(found["id"].tolist())
            assert plain(found) == expected.to_pydict()
            listed = {n for n in fields if isinstance(found[n], list)}
            assert listed == {n for n in fields if table[n].null_count}


@pytest.mark.parametrize("name", ["snappy.parquet", "file.arrow", None])
def test_runs_of_any_length_are_cut_from_sliced_buffers(tmp_path, name):
    values = {
        "text": ([f"é{n}" * (n % 4) for n in range(ROWS)], pa.string(), pa.large_string()),
        "bytes": ([bytes([n]) * (n % 4) for n in range(ROWS)], pa.binary(), pa.large_binary()),
        "ids": (
            [[n] * (n % 4) for n in range(ROWS)],
            pa.list_(pa.int8()),
            pa.large_list(pa.int64()),
        ),
        "flags": ([[n % 3 == 0] * (n % 4) for n in range(ROWS)], pa.list_(pa.bool_())),
        "empty": ([""] * ROWS, pa.string()),
    }
    columns = {f"{n} {t}": pa.array(v, t) for n, (v, *types) in values.items() for t in types}
    table = pa.table({"id": range(ROWS), **columns})[3:]
    if name:
        WRITERS[name](table, tmp_path / name)
    pipe = read(tmp_path / name) if name else sp.from_iterable(table)
    assert_gives(pipe, table)
    for batch in pipe.shuffle(ROWS).batch(5):
        assert plain(batch) == table.take((batch["id"] - 3).tolist()).to_pydict()


def test_text_that_is_not_utf8_is_named(tmp_path):
    table = pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())})
    WRITERS["file.arrow"](table, tmp_path / "a.arrow")
    with pytest.raises(DataError, match=r"a\.arrow, field 'text' of sample 1"):
        list(read(tmp_path / "a.arrow"))


def test_reading_does_not_import_pandas(tmp_path):
    """pyarrow would at many a call, which costs each worker half a second and 25 MB."""
    table = every_type().select(["f32", "flag", "a.b", "text", "blob", "ids", "pair"])
    table = table.append_column("flags", [[[True]] * ROWS])
    WRITERS["plain.parquet"](table, tmp_path / "a.parquet")
    script = """if True:
        import sys, shardpipes as sp
        rows = sp.list_shards("a.parquet").read_parquet()
        list(rows.batch(60)), list(rows.shuffle(20).batch(7)), list(rows)
        sys.exit("pandas" in sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("name", "copied"),
    [("plain.parquet", 0), ("v2.parquet", 0), ("file.arrow", 0), ("snappy.parquet", 1)],
)
@pytest.mark.usefixtures("mapped")
def test_bytes_are_copied_only_if_compressed_and_only_once(tmp_path, cache, name, copied):
    WRITERS[name](every_type(), tmp_path / name)
    loader = DataLoader(
        read(tmp_path / name, "blob").split_by_worker().batch(5), None, num_workers=2
    )
    assert [blob for batch in loader for blob in batch["blob"]] == every_type()["blob"].to_pylist()
    assert sum(file.stat().st_size for file in cache.rglob("*.made")) // (ROWS * 2000) == copied


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_named(tmp_path, name):
    WRITERS[name](every_type(), path := tmp_path / name)
    whole = path.read_bytes()
    for size in (len(whole) - 8, len(whole) // 2, 0):
        path.write_bytes(whole[:size])
        with pytest.raises(DataError, match=name):
            read(path)


@pytest.mark.parametrize("field", ["blob", "i8"])
def test_page_checksums_are_checked(tmp_path, field):
    WRITERS["plain.parquet"](every_type().select([field]), path := tmp_path / "a.parquet")
    chunk, data = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match=rf"a.parquet, field '{field}'.*checksum"):
        list(read(path))


def test_files_must_agree_in_the_columns_that_are_read(tmp_path):
    pq.write_table(pa.table({"x": [1], "y": [1]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"y": ["2"], "x": [2]}), tmp_path / "b.parquet")
    with pytest.raises(DataError, match=r"b.parquet differs from .*a.parquet.*'y' is string"):
        read(tmp_path / "*.parquet")
    with pytest.raises(UsageError, match="no field 'z'; choose from 'x', 'y'"):
        read(tmp_path / "*.parquet", "z")
    assert list(read(tmp_path / "*.parquet", "x")) == [{"x": 1}, {"x": 2}]


def test_partition_folders_give_fields(tmp_path):
    table = pa.table({"x": [1, 2, 3], "year": [9, 10, 10], "city": ["a/b c", "d", None]})
    pq.write_to_dataset(table, root := tmp_path / "lr=1" / "bucket" / "t", ["year", "city"])
    (root / "_SUCCESS").touch()
    with file_server(root.parent.parent) as server:
        for source in (root, "s3://bucket/t"):
            rows = sp.open_dataset(source, storage_options=s3_options(server.url))
            assert sorted(rows, key=lambda row: row["x"]) == table.to_pylist()


def test_remote_files_are_read_in_part_and_their_footers_once(tmp_path):
    (tmp_path / "bucket").mkdir()
    noise = np.random.default_rng(0).bytes
    table = pa.table({"x": range(20), "blob": [noise(50_000) for _ in range(20)]})
    for name in ("plain.parquet", "stream.arrow"):
        WRITERS[name](table, tmp_path / "bucket" / name)
    with file_server(tmp_path) as server:

        def rows(name, *fields):
            options = s3_options(server.url)
            return list(
                sp.open_dataset(f"s3://bucket/{name}", fields=fields, storage_options=options)
            )

        assert rows("plain.parquet", "x") == table.select(["x"]).to_pylist()
        assert (fetched := server.fetched()) < 150_000
        assert len(rows("plain.parquet", "x")) == 20 and server.fetched() == fetched
        for name in ("plain.parquet", "stream.arrow"):
            assert rows(name, "x", "blob") == table.to_pylist()


def photo(number, format="JPEG", **options):
    pixels = np.random.default_rng(number).integers(256, size=(40, 56, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def pets():
    import datasets

    features = datasets.Features(
        image=datasets.Image(),
        label=datasets.ClassLabel(names=["cat", "dog"]),
        grid=datasets.Array2D((2, 2), "float32"),
    )
    rows = [
        {"image": {"bytes": data, "path": None}, "label": n % 2, "grid": [[n, 0], [0, 0]]}
        for n, data in enumerate(PHOTOS)
    ]
    return datasets.Dataset.from_list(rows, features)


PHOTOS = [photo(n, "PNG" if n == 2 else "JPEG") for n in range(6)]


@pytest.mark.parametrize("saved", [False, True])
def test_hugging_face_files(tmp_path, pets, saved, capsys):
    source = tmp_path / "pets"
    pets.save_to_disk(source, num_shards=2) if saved else pets.to_parquet(source / "a.parquet")
    if saved:
        (source / "cache-1.arrow").write_bytes(b"of a later map()")
    pipe = sp.list_shards(source).read("arrow" if saved else "parquet")
    assert [row["image"] for row in pipe] == PHOTOS
    assert pipe.batch(6).peek()["grid"].shape == (6, 2, 2)
    assert pipe.peek()["grid"].shape == (2, 2)
    assert pipe.decode().peek()["image"].shape == (3, 40, 56)
    crop = {"image": sp.CenterCrop(16)}
    expected = sp.from_iterable([{"image": data} for data in PHOTOS]).decode(crop).batch(6)
    assert pipe.decode(crop).batch(6).peek()["image"].equal(expected.peek()["image"])

    for command in (["info"], ["convert", tmp_path / "out"]):
        assert not main([command[0], str(source), *map(str, command[1:])])
    assert (tmp_path / "out" / "paged-classes.txt").read_text() == "cat\ndog\n"
    assert sp.open_dataset(tmp_path / "out")[5]["grid"].dtype == np.float32


def test_a_folder_of_splits_and_an_image_without_bytes_are_refused(tmp_path, pets):
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": ["train"]}))
    with pytest.raises(UsageError, match="/train"):
        sp.open_dataset(tmp_path)
    rows = pa.Table.from_pylist([{"image": {"path": "a.jpg"}}], pets.data.schema)
    with pytest.raises(DataError, match=r"only the path 'a\.jpg'"):
        list(sp.from_iterable(rows))


def test_a_dataset_gives_its_own_items_and_is_stored_with_its_own_bytes(tmp_path, pets):
    chosen = pets.select([4, 2, 0])
    for given, own in zip(sp.from_iterable(chosen), chosen, strict=True):
        assert given == own
    for name, samples in {
        "a": chosen,
        "b": sp.from_iterable(chosen),
        "c": pets.data.table.take([4, 2, 0]),
        "d": chosen.flatten_indices().data,
        "e": (stream := chosen.to_iterable_dataset()),
        "f": chosen.to_pandas()[["image"]],
    }.items():
        sp.write_paged(samples, tmp_path / name)
        assert [row["image"] for row in sp.open_dataset(tmp_path / name)] == PHOTOS[4::-2]
    assert "decode_example" not in vars(stream.features["image"])  # the user's is left as it was
    for name in "abcde":
        assert (tmp_path / name / "paged-classes.txt").read_text() == "cat\ndog\n"
    crop = {"image": sp.CenterCrop(16)}
    undecoded = sp.from_iterable(pets.to_pandas()).decode(crop).peek()["image"]
    assert undecoded.equal(crop["image"](PHOTOS[0]))

    tensors = chosen.with_format("torch", ["image"])
    assert sp.from_iterable(tensors).peek()["image"].equal(tensors[0]["image"])
    sizes = chosen.with_transform(lambda rows: {"width": [i.width for i in rows["image"]]})
    assert list(sp.from_iterable(sizes)) == [{"width": 56}] * 3


def test_a_dataset_still_turns_its_images_upright(pets):
    (exif := Image.Exif())[274] = 6
    row = {**pets[0], "image": {"bytes": photo(0, exif=exif), "path": None}}
    turned = pets.from_list([row], pets.features)
    assert list(sp.from_iterable(turned))[-1]["image"].size == (40, 56)


def test_tables_and_data_frames_give_their_rows(tmp_path):
    import pandas as pd

    table = pa.concat_tables([every_type()[:9], every_type()[9:]])
    assert_gives(sp.from_iterable(table), table)
    check_laws(sp.from_iterable(table.select(["f32", "flag", "text"])).shuffle(9).batch(4))
    columns = {"x": np.array([1, np.nan], "f4"), "n": pd.array([None, 2]), "s": ["a", None]}
    frame = pd.DataFrame(columns, index=[7, 3])
    batch = sp.from_iterable(frame).batch(2).peek()
    assert batch.pop("x").isnan().tolist() == [False, True]
    assert batch == {"n": [None, 2], "s": ["a", None]}
    for name, given in {
        "a": frame[["x"]],
        "b": table.select(["f32"]).rename_columns(["x"]),
    }.items():
        sp.write_paged(given, tmp_path / name)
        stored = sp.list_shards(tmp_path / name).read_paged().batch(100).peek()["x"]
        np.testing.assert_array_equal(stored.numpy(), np.asarray(given["x"]), strict=True)


def test_a_table_beside_images_does_not_hide_them(tmp_path, capsys):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "0.jpg").write_bytes(PHOTOS[0])
    pq.write_table(pa.table({"other": [1]}), tmp_path / "metadata.parquet")
    assert not main(["info", str(tmp_path)])
    assert "label" in capsys.readouterr().out


def test_nulls_in_paged_files(tmp_path):
    table = every_type().select(["a.b", "text", "holes", "ids"])
    table = table.append_column("gaps", [[[n, None if n == 1 else 0] for n in range(ROWS)]])
    sp.write_paged(table, tmp_path / "a")
    stored = sp.list_shards(tmp_path / "a").read_paged()
    assert plain(stored.batch(ROWS).peek()) == table.to_pydict()
    assert plain(list(stored)[3]) == {"a.b": None, "text": None, "gaps": [3, 0]}

    late = pa.table({"ids": [[1, 2]] * 5001 + [[1, None]] + [[1, 2]] * 5000})
    with pytest.raises(DataError, match=r"5001: field 'ids'.* None in it.*\{'ids': 'json'\}"):
        sp.write_paged(late, tmp_path / "b")
    sp.write_paged(late, tmp_path / "c", types={"ids": "json"})
    assert list(sp.open_dataset(tmp_path / "c")) == late.to_pylist()


def test_categories_may_differ_in_number_between_files(tmp_path):
    for name, index in {"a": pa.int8(), "b": pa.int16()}.items():
        column = pa.array([name], pa.dictionary(index, pa.string()))
        pq.write_table(pa.table({"kind": column}), tmp_path / f"{name}.parquet")
    assert sp.list_shards(tmp_path).read_parquet().batch(2).peek() == {"kind": ["a", "b"]}


def test_verify_finds_damage_that_the_cache_hides(tmp_path, capsys):
    table = pa.table({"text": ["some words"]})
    for name in "ab":
        path = tmp_path / f"{name}.parquet"
        pq.write_table(table, path, compression="none", write_page_checksum=True)
    assert len(list(sp.list_shards(tmp_path).read_parquet())) == 2
    assert not main(["verify", str(tmp_path)])
    assert capsys.readouterr().out == "OK: 2 samples in 2 shards.\n"
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"some", b"same", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert main(["verify", str(tmp_path)]) == 1
    assert re.search(r"(?s)b\.parquet.*checksum.*1 of 2 files", capsys.readouterr().out)


@pytest.mark.parametrize("name", WRITERS)
def test_the_order_does_not_depend_on_how_files_are_read(tmp_path, name):
    WRITERS[name](pa.table({"n": np.arange(200)}), path := tmp_path / name)
    reader = "read_parquet" if name.endswith("parquet") else "read_arrow"
    shards = (sp.list_shards(path, access=way).shuffle_shards() for way in ("map", "read"))
    mapped, unmapped = (list(getattr(each, reader)().shuffle(20)) for each in shards)
    assert mapped == unmapped


def test_permuted_tensors_are_refused(tmp_path):
    x = np.arange(24).reshape(2, 3, 4).transpose(0, 2, 1)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x), "n": [0, 1]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    for source, given in ((read, path), (sp.from_iterable, table)):
        with pytest.raises(DataError, match="'x' are stored with permuted axes"):
            source(given)
    assert list(read(path, "n")) == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("keys", [["007", "7"], [2**63 - 1, -(2**63)], [str(2**63), "1"]])
def test_partition_keys_stay_apart(tmp_path, keys):
    pq.write_to_dataset(pa.table({"k": keys, "n": [0, 1]}), tmp_path, ["k"])
    assert {row["n"]: row["k"] for row in sp.open_dataset(tmp_path)} == dict(enumerate(keys))


@pytest.mark.parametrize(
    "dtype", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
)
def test_every_number_batches_from_paged_files(tmp_path, dtype):
    sp.write_paged(pa.table({"n": np.array([5, 1], dtype)}), tmp_path)
    batch = sp.list_shards(tmp_path).read_paged().batch(2).peek()["n"].numpy()
    assert (batch.tolist(), batch.dtype) == ([5, 1], dtype)


def test_where_names_a_field_with_nulls():
    rows = sp.from_iterable(pa.table({"score": [0.9, None, 0.1], "name": ["a", None, "b"]}))
    with pytest.raises(TypeError, match="'name' has nulls"):
        rows.where(lambda c: c["name"] > "a", fields=["name"])
    kept = rows.where(lambda c: c["score"].astype(float) > 0.5, fields=["score"])
    assert list(kept) == [{"score": 0.9, "name": "a"}]


def test_json_columns_are_parsed_as_datasets_does(tmp_path):
    import datasets

    text = datasets.Json()
    features = datasets.Features(tools=text, turns=datasets.List(text), call={"arguments": text})
    rows = [
        {"tools": [{"a": 1}], "turns": [{"role": "user"}, {"n": 2}], "call": {"arguments": {}}},
        {"tools": None, "turns": [], "call": {"arguments": {"town": "Oslo"}}},
    ]
    dataset = datasets.Dataset.from_list(rows, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for pipe in (read(tmp_path / "a.parquet"), read(tmp_path / "saved"), dataset.data):
        assert list(sp.from_iterable(pipe)) == list(dataset) == rows
        assert sp.from_iterable(pipe).batch(2).peek() == dataset[:]
    pq.write_table(pa.table({"x": pa.array(["{"], pa.json_())}), tmp_path / "b.parquet")
    with pytest.raises(DataError, match=r"b.parquet, field 'x' of sample 0.*is JSON"):
        list(read(tmp_path / "b.parquet"))


def test_many_text_columns_keep_their_values_in_every_group_and_copy(tmp_path):
    table = pa.table({f"c{n}": [f"{n}.{row}" for row in range(30)] for n in range(40)})
    pq.write_table(table, tmp_path / "wide.parquet", row_group_size=10)
    pipe = sp.list_shards(tmp_path / "wide.parquet", cache_dir=tmp_path / "cache").read_parquet()
    assert pipe.peek() == table.to_pylist()[0]
    assert list(pickle.loads(pickle.dumps(pipe))) == list(pipe) == table.to_pylist()
