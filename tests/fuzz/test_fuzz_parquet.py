"""Damaged Parquet and Arrow files give values or a named error, and never other bytes."""

import io
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.damage import mutated

import shardpipes as sp
from shardpipes import PipeError

pytestmark = pytest.mark.fuzz

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
BLOBS = [bytes([n]) * n for n in range(12)]
PLAIN = {"compression": "none", "use_dictionary": False, "write_batch_size": 4, "data_page_size": 1}


@pytest.mark.parametrize("format", ["parquet", "file", "stream"])
def test_whole_files(tmp_path, format):
    pairs = pa.array([[1, 2]] * 12, pa.list_(pa.int8(), 2))
    table = pa.table({"x": range(12), "b": BLOBS, "s": ["é"] * 12, "l": [[1.0]] * 12, "p": pairs})
    out, rng, refused = io.BytesIO(), random.Random(0), 0
    if format == "parquet":
        pq.write_table(table, out, row_group_size=6, store_schema=False, **PLAIN)
    else:
        with getattr(pa.ipc, f"new_{format}")(out, table.schema) as writer:
            writer.write_table(table, 6)
    for number in range(40 * SCALE):
        path = tmp_path / f"{number}.{'parquet' if format == 'parquet' else 'arrow'}"
        path.write_bytes(mutated(rng, out.getvalue(), 0, len(out.getvalue())))
        try:
            shards = sp.list_shards(path, cache_dir=tmp_path / "cache")
            list(shards.read(path.suffix[1:]).batch(5))
        except PipeError as error:
            assert path.name in str(error)
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("values", "stored", "damaged", "cause"),
    [
        (range(12), b"\x25\x02", b"\x25\x00", "histogram"),  # optional becomes required
        (BLOBS, b"\x25\x02", b"\x25\x00", "histogram"),
        (range(12), b"\x04\x25\x02", b"\x0a\x25\x02", "two types"),  # int64 becomes double
    ],
    ids=["numbers", "bytes", "type"],
)
def test_a_schema_that_contradicts_its_chunks_is_an_error_and_no_abort(
    tmp_path, values, stored, damaged, cause
):
    pq.write_table(pa.table({"b": values}), path := tmp_path / "a.parquet", store_schema=False)
    path.write_bytes(path.read_bytes().replace(stored + b"\x18\x01b", damaged + b"\x18\x01b"))
    with pytest.raises(PipeError, match=rf"a\.parquet.*{cause}"):
        list(sp.list_shards(path, cache_dir=tmp_path / "cache").read_parquet())
