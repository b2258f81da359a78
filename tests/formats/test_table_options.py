"""Nulls, categories and timestamps as tensors, and `where` on nulls and on unread columns."""

import datetime
import pickle

import numpy as np
import pytest
import torch

import shardpipes as sp

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("pyarrow.feather")


@pytest.fixture(params=["parquet", "arrow"])
def read(request, tmp_path):
    """Write a file of two rows a group for each dict of columns, and read them all."""

    def write_and_read(*files, **options):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        for number, columns in enumerate(files):
            table, path = pa.table(columns), folder / f"{number}.{request.param}"
            if request.param == "parquet":
                pq.write_table(table, path, row_group_size=2)
            else:
                pa.feather.write_feather(table, path, "uncompressed", chunksize=2)
        return sp.list_shards(folder).read(**options)

    return write_and_read


def whole(pipe, **options):
    return pipe.batch(100, **options).peek()


def test_filled_columns_are_tensors_of_a_type_that_holds_the_value(read):
    columns = {
        "price": pa.array([1.5, None, 2.5], "float32"),
        "count": pa.array([None, 255, 3], "uint8"),
        "age": pa.array([7, 8, None], "int32"),
        "flag": [True, None, False],
        "pair": pa.array([[1, 2], [3, None], None], pa.list_(pa.int16(), 2)),
        "note": ["a", None, "b"],
        "left": [1, None, 2],
    }
    fills = {"price": 0, "count": -1, "age": np.nan, "flag": False, "pair": 9, "note": ""}
    batch = whole(read(columns, fill_nulls=fills))
    expected = {
        "price": torch.tensor([1.5, 0, 2.5]),
        "count": torch.tensor([-1, 255, 3]),
        "age": torch.tensor([7, 8, np.nan], dtype=torch.float64),
        "flag": torch.tensor([True, False, False]),
        "pair": torch.tensor([[1, 2], [3, 9], [9, 9]], dtype=torch.int16),
    }
    assert (batch.pop("note"), batch.pop("left")) == (["a", "", "b"], [1, None, 2])
    torch.testing.assert_close(batch, expected, equal_nan=True)


def test_one_number_fills_only_what_has_nulls(read):
    columns = {"x": [1.0, None], "label": [0, 1], "ids": [None, [4, 5]], "note": [None, "a"]}
    batch = whole(read(columns, fill_nulls=np.nan), collate=sp.Jagged())
    assert batch["x"].isnan().tolist() == [False, True] and batch["label"].dtype == torch.int64
    assert (batch["ids"].tolist(), batch["ids_offsets"].tolist()) == ([4, 5], [0, 0, 2])
    assert batch["ids"].dtype == torch.int64 and batch["note"] == [None, "a"]


def test_a_column_that_a_file_lacks_is_filled(read):
    pipe = read({"a": [1]}, {"a": [2], "b": [5], "c": ["x"]}, fill_nulls=-1, categories=["c"])
    assert [whole(pipe)[name].tolist() for name in "bc"] == [[-1, 5], [1, 0]]


def test_another_fill_is_not_taken_from_the_cache(tmp_path):
    pq.write_table(pa.table({"x": [1, None]}), tmp_path / "a.parquet")
    pipes = [sp.list_shards(tmp_path).read_parquet(fill_nulls={"x": n}) for n in (7, 8)]
    assert [whole(pipe)["x"].tolist() for pipe in pipes] == [[1, 7], [1, 8]]


def test_categories_do_not_depend_on_the_dictionaries_of_files(read):
    first = {"city": pa.array(["Rome", "Oslo", "Rome"]).dictionary_encode(), "user": [90, 5, 90]}
    second = {"city": ["Bern", None], "user": [5, -3]}
    pipe = read(first, second, categories=["city", "user"])
    assert pipe.categories == {"city": ["Bern", "Oslo", "Rome", None], "user": [-3, 5, 90]}
    batch = whole(pickle.loads(pickle.dumps(pipe)))
    assert [batch[name].tolist() for name in batch] == [[2, 1, 2, 0, 3], [2, 1, 2, 1, 0]]
    assert pipe.classes is None and pipe.map(dict).categories == pipe.categories


def test_other_files_get_the_same_ids(read):
    train = read({"label": ["dog", "cat"]}, categories=["label"])
    assert train.classes == ["cat", "dog"]
    assert list(read({"label": ["dog"]}, categories=train.categories)) == [{"label": 1}]
    with pytest.raises(sp.DataError, match="'label' holds 'owl'"):
        list(read({"label": ["owl"]}, categories=train.categories))
    others = read({"label": ["owl", "dog", None]}, categories={"label": [None, "dog"]})
    assert whole(others)["label"].tolist() == [0, 1, 0]


def test_pipes_with_other_ids_are_not_joined(read):
    pipes = [read({"city": cities}, categories=["city"]) for cities in (["a", "b"], ["b"])]
    with pytest.raises(sp.UsageError, match="number the categories of 'city' differently"):
        sp.concat(pipes)


def test_lists_of_categories_become_lists_of_ids(read):
    tags = {"tags": [["b", "a"], None, [], ["c", None]]}
    pipe = read(tags, categories=["tags"], fill_nulls={"tags": "?"})
    assert pipe.categories == {"tags": ["?", "a", "b", "c"]}
    assert [sample["tags"].tolist() for sample in pipe] == [[2, 1], [], [], [3, 0]]


@pytest.mark.parametrize(("unit", "a_second"), [("s", 1), ("ms", 1000), ("ns", 10**9)])
def test_times_are_counted_in_utc_and_rounded_down(read, unit, a_second):
    columns = {
        "at": pa.array([-1_500_000, 2_000_000], pa.timestamp("us", "Asia/Tokyo")),
        "day": [datetime.date(1970, 1, 2), None],
        "took": pa.array([None, 3], pa.duration("s")),
    }
    batch = whole(read(columns, timestamps=unit, fill_nulls={"day": -1}))
    assert batch["at"].tolist() == [-3 * a_second // 2, 2 * a_second]
    assert batch["day"].tolist() == [86_400 * a_second, -1]
    assert batch["took"] == [None, 3 * a_second]


def test_csv_columns_and_folder_names_take_the_options(tmp_path):
    (tmp_path / "a.csv").write_text("city,price\nRome,\nOslo,2\n")
    batch = whole(sp.list_shards(tmp_path / "a.csv").read_csv(fill_nulls=0, categories="city"))
    assert (batch["city"].tolist(), batch["price"].tolist()) == ([1, 0], [0, 2])
    for name in ("us", "de"):
        (folder := tmp_path / "table" / f"land={name}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [1]}), folder / "0.parquet")
    pipe = sp.list_shards(tmp_path / "table").read_parquet(categories={"land": ["us", "de"]})
    assert whole(pipe)["land"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill_nulls": {"prize": 0}}, "no field 'prize'"),
        ({"fill_nulls": {"city": 0}}, "cannot be filled with 0"),
        ({"fill_nulls": {"price": "0"}}, "cannot be filled with '0'"),
        ({"fill_nulls": {"price": []}}, r"cannot be filled with \[\]"),
        ({"fill_nulls": {"at": 0}}, "Pass timestamps="),
        ({"fill_nulls": "0"}, "takes a number"),
        ({"categories": ["price"]}, "holds double"),
        ({"categories": {"city": [1, None]}}, "1 cannot be one of"),
        ({"categories": {"city": ["a", "a"]}}, "twice"),
        ({"categories": {"city": {"a", "b"}}}, "must be a list"),
        ({"timestamps": "hours"}, "timestamps"),
    ],
)
def test_wrong_options_are_refused(read, options, message):
    columns = {"price": [1.5], "city": ["a"], "at": [datetime.datetime(2020, 1, 1)]}
    with pytest.raises(sp.UsageError, match=message):
        read(columns, **options)


def kept(pipe, fn, name):
    return [sample["n"] for sample in pipe.where(fn, fields=[name])]


@pytest.mark.parametrize("source", ["file", "list"])
def test_where_sees_null_numbers_as_nan(read, source):
    columns = {"n": range(5), "x": [1, 9, None, 7, 0], "id": [2**60 + 1, None, 2**60, 1, 2]}
    pipe = read(columns) if source == "file" else sp.from_iterable(pa.table(columns).to_pylist())
    assert kept(pipe, lambda c: c["x"] > 5, "x") == [1, 3]
    assert kept(pipe, lambda c: np.isnan(c["x"]), "x") == [2]
    assert kept(pipe, lambda c: c["x"] != None, "x") == [0, 1, 3, 4]  # noqa: E711
    assert kept(pipe, lambda c: c["id"] == 2**60, "id") == [2]
    assert kept(pipe, lambda c: c["id"] == None, "id") == [1]  # noqa: E711


def test_planning_reads_columns_that_are_not_delivered(read):
    pipe = read({"n": range(4), "x": [5, None, 0, 7]}, fields=["n"], fill_nulls={"x": 9})
    for each in (pipe, pickle.loads(pickle.dumps(pipe))):
        assert list(each.where(lambda c: c["x"] > 5, fields=["x"])) == [{"n": 1}, {"n": 3}]
    assert {"n": 2} not in list(pipe.sample("x", 50))
    with pytest.raises(sp.UsageError, match="no field 'y'"):
        pipe.where(lambda c: c["y"] > 5, fields=["y"])


def test_nested_values_come_in_any_order(read):
    chats = [[{"role": "user", "n": n}] * (n % 3) if n % 7 else None for n in range(60)]
    pipe = read({"chat": chats[:25]}, {"chat": chats[25:]}, index_field="at").shuffle(60)
    assert all(sample["chat"] == chats[sample["at"]] for sample in pipe)
    assert all(batch["chat"] == [chats[n] for n in batch["at"]] for batch in pipe.batch(24))


def test_converted_text_and_bytes_keep_their_values_and_their_runs(read, tmp_path):
    texts = ["", "é", "é", "ab", "ac", ""] * 3
    columns = {"text": texts, "data": [text.encode() for text in texts], "episode": sorted(texts)}
    sp.write_paged(read(columns), tmp_path / "paged")
    assert list(sp.open_dataset(tmp_path / "paged")) == pa.table(columns).to_pylist()
    windows = sp.open_dataset(tmp_path / "paged", window=sp.Window(3, within="episode"))
    assert [window["episode"][0] for window in windows] == [""] * 4 + ["ab", "ac"] + ["é"] * 4


def test_a_character_that_is_split_between_two_rows_is_not_converted(read, tmp_path):
    cells = [b"a"] * 1000
    cells[900:902] = b"\xc3", b"\xa9"
    with pytest.raises(sp.DataError, match=r"sample 90[01]|UTF8"):
        sp.write_paged(read({"text": pa.array(cells).view(pa.string())}), tmp_path / "paged")
