"""The parser of page headers. A reader hides its refusals, by asking pyarrow instead."""

import io
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.damage import mutated

from shardpipes.formats.arrow.pages import value_ranges
from shardpipes.storage.file import MemoryFile

pytestmark = pytest.mark.fuzz

SCALE = int(os.environ.get("FUZZ_SCALE", 1))
BLOBS = [bytes([n]) * n for n in range(12)]
PLAIN = {"compression": "none", "use_dictionary": False, "write_batch_size": 4, "data_page_size": 1}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("checksums", [False, True])
def test_page_headers(version, checksums):
    options = {**PLAIN, "data_page_version": version, "write_page_checksum": checksums}
    pq.write_table(pa.table({"blob": BLOBS}), out := io.BytesIO(), **options)
    size, rng = pq.read_metadata(out).row_group(0).column(0).total_compressed_size, random.Random(0)

    def values(data):
        ranges = value_ranges(MemoryFile("a", data), 4, size, True) or []
        assert all(4 <= at <= at + length <= 4 + size for at, length in ranges)
        return [data[at : at + length] for at, length in ranges]

    assert values(out.getvalue()) == BLOBS
    for _ in range(1000 * SCALE):
        found = values(mutated(rng, out.getvalue(), 4, 4 + size))
        if checksums and len(found) == len(BLOBS):  # another count is refused
            assert found == BLOBS
