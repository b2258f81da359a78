"""Parquet and Arrow files as several libraries, versions and accidents leave them."""

import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support.servers import file_server, s3_options

import shardpipes as sp

UUID = "0b6f3c1e-8a52-4d7b-9c10-2f4e6a8b0c1d"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def folder_of(folder, format, *tables, **options):
    for number, columns in enumerate(tables):
        table, path = pa.table(columns), folder / f"{number}.{format}"
        if format == "parquet":
            pq.write_table(table, path, **options)
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, options.get("row_group_size"))
    return sp.list_shards(folder).read(format)


def plain(values):
    values = values.tolist() if isinstance(values, np.ndarray | torch.Tensor) else values
    return list(map(plain, values)) if isinstance(values, list) else values


HARMLESS = {
    "large text": (["a"], pa.array(["b"], pa.large_string())),
    "text views": (pa.array(["a"], pa.string_view()), ["b"]),
    "categories": (pa.array(["a"]).dictionary_encode(), ["b"]),
    "only nulls first": ([None], ["b"]),
    "only nulls among numbers": ([1], [None]),
    "widths": (pa.array([1], pa.int8()), [1000]),
    "integers that pandas made floats": ([1], [2.5]),
    "large bytes": ([b"a" * 2000], pa.array([b"b" * 2000], pa.large_binary())),
    "lists": ([[1, 2]], pa.array([[3]], pa.large_list(pa.int32()))),
    "empty lists": ([[]], [["a"]]),
    "lists of a size": (pa.array([[1, 2]], pa.list_(pa.int64(), 2)), [[3]]),
    "structs": ([{"a": "x"}], pa.array([{"a": "y"}], pa.struct({"a": pa.large_string()}))),
    "times": (pa.array([1000], pa.timestamp("ms")), pa.array([10**6], pa.timestamp("us"))),
}


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("name", HARMLESS)
def test_types_that_differ_harmlessly_are_unified(tmp_path, format, name):
    tables = [pa.table({"x": values}) for values in HARMLESS[name]]
    pipe = folder_of(tmp_path, format, *tables)
    expected = [table["x"][0].as_py() for table in tables]
    assert [plain(row["x"]) for row in pipe] == expected
    batches = [batch["x"] for size in (1, 2) for batch in pipe.batch(size)]
    assert plain(batches) == [expected[:1], expected[1:], expected]
    assert len({getattr(batch, "dtype", list) for batch in batches}) == 1


@pytest.mark.parametrize("other", [["a"], [True]])
def test_types_of_another_kind_are_refused(tmp_path, other):
    with pytest.raises(sp.DataError, match=r"1.parquet differs from .*0.parquet: the column 'x'"):
        folder_of(tmp_path, "parquet", {"x": [b"a"] if other == ["a"] else [1]}, {"x": other})


def test_an_integer_is_not_rounded_into_a_float(tmp_path):
    with pytest.raises(sp.DataError, match=r"0.parquet, field 'x'.*9007199254740993"):
        list(folder_of(tmp_path, "parquet", {"x": [2**53 + 1]}, {"x": [0.5]}))


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_columns_that_were_added_later_are_none_before(tmp_path, format):
    pipe = folder_of(tmp_path, format, {"x": [1]}, {"x": [2], "n": [5], "text": ["a"]})
    assert list(pipe) == [{"x": 1, "n": None, "text": None}, {"x": 2, "n": 5, "text": "a"}]
    assert [batch["n"] for batch in pipe.batch(1)] == [[None], [5]]
    with pytest.raises(sp.DataError, match=r"has the column 'y'.*has 'n' instead"):
        folder_of(tmp_path, format, {"y": [1]})
    assert list(sp.list_shards(tmp_path).read(format, ["y"])) == [{"y": 1}, {"y": None}]


@pytest.mark.parametrize("format", ["parquet", "no statistics", "arrow", "table", "frame"])
def test_a_column_with_a_null_is_a_list_in_every_batch(tmp_path, format):
    table = pa.table({"n": [1, 2, None, 4], "whole": [1, 2, 3, 4]})
    if format == "frame":
        pipe = sp.from_iterable(table.to_pandas().convert_dtypes())
    elif format == "table":
        pipe = sp.from_iterable(table)
    elif format == "no statistics":
        pipe = folder_of(tmp_path, "parquet", table, row_group_size=2, write_statistics=False)
    else:
        pipe = folder_of(tmp_path, format, table, row_group_size=2)
    for chain in (pipe, pipe.filter(len)):
        batches = list(chain.batch(2))
        assert [batch["n"] for batch in batches] == [[1, 2], [None, 4]]
        assert all(batch["whole"].dtype == torch.int64 for batch in batches)
    known = pipe.filter(lambda row: row["n"] is not None).map(int, field="n")
    assert known.batch(3).peek()["n"].tolist() == [1, 2, 4]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_arrays_with_a_null_are_a_list_in_every_batch(tmp_path, format):
    pairs = pa.array([[1, 2], [3, None]], pa.list_(pa.int8(), 2))
    first, second = folder_of(tmp_path, format, {"x": pairs}).batch(1)
    assert type(first["x"]) is list and first["x"][0].tolist() == [1, 2]
    assert second["x"] == [[3, None]]


def test_a_wrong_count_of_rows_is_refused(tmp_path):
    pq.write_table(pa.table({"id": range(300)}), path := tmp_path / "a.parquet", row_group_size=100)
    data = path.read_bytes()
    at = data.rindex(b"\x16\xc8\x01") + 1  # the last row group's 100, in Thrift
    path.write_bytes(data[:at] + b"\x88" + data[at + 1 :])
    with pytest.raises(sp.DataError, match=r"a.parquet.*counts 300 rows.*have 268"):
        sp.open_dataset(path)


@pytest.mark.parametrize("columns", [1, 2, 20, 130])
@pytest.mark.parametrize("groups", [3, 15, 130])
def test_any_row_group_is_read_by_itself(tmp_path, columns, groups):
    table = {f"c{n}": np.arange(2 * groups) + n for n in range(columns)}
    folder_of(tmp_path, "parquet", table, row_group_size=2)
    rows = sp.open_dataset(tmp_path, fields=[last := f"c{columns - 1}"])
    picks = [2 * groups - 1, 0, groups, 2 * groups - 3]
    assert [row[last] for row in rows[picks]] == table[last][picks].tolist()


def test_values_that_look_like_a_row_group_in_the_footer_do_no_harm(tmp_path):
    values = [b"\0\x19\x1c\x26" + bytes([n]) for n in range(8)]
    pipe = folder_of(tmp_path, "parquet", {"x": values}, row_group_size=2)
    assert [row["x"] for row in pipe] == values


@pytest.mark.parametrize("deltas", [False, True])
@pytest.mark.parametrize("access", ["map", "read"])
def test_a_streams_dictionaries_may_grow_or_be_replaced(tmp_path, deltas, access):
    def column(words):
        return pa.DictionaryArray.from_arrays([0, len(words) - 1], list(words))

    steps = zip(["a", "ab", "abc", "x", "xy", "xy"], "kklmmn", strict=True)
    batches = [
        pa.record_batch({"u": column(u), "v": column(v), "w": column("w")}) for u, v in steps
    ]
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=deltas)
    with pa.ipc.new_stream(
        path := tmp_path / "a.arrows", batches[0].schema, options=options
    ) as out:
        for batch in batches:
            out.write_batch(batch)
    rows = sp.list_shards(path, access=access).read_arrow().select(np.arange(12)[::-1])
    assert list(rows) == pa.Table.from_batches(batches).to_pylist()[::-1]


def test_a_big_endian_stream_gives_its_numbers(tmp_path):
    table = pa.table({"n": np.array([1, 2, 3], "<i4").byteswap()})
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    data = bytearray(sink.getvalue())

    def slots(table):
        return table - struct.unpack_from("<i", data, table)[0] + 4

    def follow(table, slot):
        field = table + struct.unpack_from("<H", data, slots(table) + 2 * slot)[0]
        return field + struct.unpack_from("<I", data, field)[0]

    # No writer here makes one. Let the schema's `endianness` point at a 1: its count of columns.
    schema = follow(8 + struct.unpack_from("<I", data, 8)[0], 2)
    struct.pack_into("<H", data, slots(schema), follow(schema, 1) - schema)
    assert pa.ipc.open_stream(data).read_all()["n"].to_pylist() == [1, 2, 3]
    (tmp_path / "a.arrows").write_bytes(data)
    assert sp.list_shards(tmp_path).read_arrow().batch(3).peek()["n"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("name", ["a.parquet", "a.tar", "a.jsonl", "a.bin", "index.json", "a.jpg"])
def test_a_git_lfs_pointer_is_named(tmp_path, name):
    (folder := tmp_path / "cat").mkdir()
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234567\n"
    (folder / name).write_text(pointer)
    with pytest.raises(sp.DataError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        list(sp.image_folder(tmp_path) if name == "a.jpg" else sp.list_shards(folder))


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/00000000000000000007.json", ""),
        ("Delta", "_delta_log/00000000000000000000.json", "year=1/"),
        ("Hudi", ".hoodie/hoodie.properties", ""),
        ("Iceberg", "metadata/v1.metadata.json", "data/"),
    ],
)
def test_a_managed_table_is_refused_unless_its_files_are_named(tmp_path, kind, log, data):
    root = tmp_path / "bucket" / "table"
    for path in (root / log, file := root / f"{data}part-{UUID}.parquet"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")
    pq.write_table(pa.table({"n": [1]}), file)
    with file_server(tmp_path) as server:
        for source in (file.parent, f"{root}/**/*.parquet", f"s3://bucket/table/{data}"):
            with pytest.raises(sp.UsageError, match=f"table is an? {kind} table"):
                sp.list_shards(source, storage_options=s3_options(server.url))
    assert sp.open_dataset([file])[0]["n"] == 1


def test_a_rare_null_is_written_without_a_declared_type(tmp_path):
    table = pa.table({"n": [None if n == 5001 else n for n in range(10_000)]})
    sp.write_paged(folder_of(tmp_path, "parquet", table), tmp_path / "out")
    assert sp.open_dataset(tmp_path / "out")[5000:5002] == [{"n": 5000}, {"n": None}]
