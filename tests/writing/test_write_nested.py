"""Values that JSON cannot hold: the writers take whatever the readers give."""

import datetime as dt
import io
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support.chains import run

import shardpipes as sp

GOLDEN = Path(__file__).parents[1] / "golden" / "paged-v1-nested"
MOMENT = dt.datetime(2024, 10, 27, 2, 30, 1, 5, ZoneInfo("Europe/Oslo"), fold=1)
VALUES = [
    MOMENT,
    dt.datetime(1999, 1, 2),
    [dt.date(2024, 2, 29), dt.time(1, 2, 3), dt.timedelta(days=-3, microseconds=1), None],
    {"price": Decimal("1.10"), 7: UUID(int=5), (1, "a"): 2j, "bytes": {"bytes": b"\0\xff"}},
    np.datetime64("2024-01-01T00:00:00.000000001"),
    [np.arange(6, dtype="f2").reshape(2, 3), np.array(["a", "é"]), np.float32(0.5)],
    {"z": torch.ones(2, dtype=torch.bfloat16)},
    None,
]


def png(value, side=8):
    Image.new("RGB", (side, side), (value, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_values_come_back_as_they_were_and_old_files_open(tmp_path):
    sp.write_paged([{"x": value} for value in VALUES], tmp_path)
    for folder in (tmp_path, GOLDEN):
        assert [repr(sample["x"]) for sample in sp.open_dataset(folder)] == list(map(repr, VALUES))


@pytest.fixture
def table(tmp_path):
    columns = {
        "when": pa.array([MOMENT, None], pa.timestamp("us", "Europe/Oslo")),
        "day": [dt.date(2024, 1, 1), dt.date(2024, 1, 2)],
        "clock": [None, dt.time(3)],
        "took": [dt.timedelta(seconds=1.5), None],
        "price": [Decimal("1.10"), Decimal("2.00")],
        "file": [{"name": "a", "data": b"1"}, {"name": "b", "data": None}],
        "frames": [[], [png(1), png(2)]],
        "tags": pa.array([[("a", b"1")], []], pa.map_(pa.string(), pa.binary())),
        "times": [[MOMENT, None], []],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return sp.list_shards(tmp_path / "a.parquet").read_parquet()


def test_any_table_becomes_a_paged_dataset(table, tmp_path):
    sp.write_paged(table, tmp_path / "paged")
    paged = sp.list_shards(tmp_path / "paged").read_paged()
    assert list(paged) == list(table) and run(paged.batch(2)) == run(table.batch(2))


def test_any_table_becomes_a_tar(table, tmp_path):
    sp.write_tar(table, tmp_path / "tar")
    first, second = sp.list_shards(tmp_path / "tar").read_tar().decode()
    assert dt.datetime.fromisoformat(first["when.json"]).timestamp() == MOMENT.timestamp()
    assert (first["price.json"], first["took.json"]) == ("1.10", 1.5)
    assert second["frames.1.png"][0, 0, 0] == 2


def test_nanoseconds_are_kept(tmp_path):
    pandas = pytest.importorskip("pandas")
    times = [pandas.Timestamp(1_700_000_000_123_456_789, tz="Asia/Tokyo"), pandas.Timedelta(-1001)]
    sp.write_paged([{"x": times}], tmp_path)
    assert sp.open_dataset(tmp_path)[0]["x"] == times


@pytest.mark.parametrize("workers", [0, 1])
def test_lists_of_images_decode(tmp_path, workers):
    images = [[Image.open(io.BytesIO(png(n))), png(9, 16)][: n + 1] for n in range(2)]
    sp.write_paged([{"pages": each} for each in images], tmp_path, workers=workers)
    pipe = sp.list_shards(tmp_path).read_paged()
    assert list(pipe)[1]["pages"] == [png(1), png(9, 16)]
    assert [len(sample["pages"]) for sample in pipe.decode()] == [1, 2]
    assert list(pipe.decode({"pages": sp.Resize(4)}))[1]["pages"][:, 0, 0, 0].tolist() == [1, 9]


def test_a_late_value_that_json_lacks_names_the_type(tmp_path):
    samples = [{"x": [MOMENT] if n == 1 else []} for n in range(1000)]
    with pytest.raises(sp.DataError, match=r"sample 1:.*types=\{'x': 'nested'\}"):
        sp.write_paged(samples, tmp_path)
