"""Many fields of single numbers are read from paged files in one step."""

import numpy as np
import pytest
from support.servers import file_server, s3_options

import shardpipes as sp
from shardpipes import DataError
from shardpipes.testing import check_laws

DTYPES = ["f4", "f4", "f4", "i8", "u1", "?", "f2", "i2", "f8", "c8", "c16"]


def write(folder, count, **options):
    rng = np.random.default_rng(0)
    columns = {f"x{n}": rng.integers(200, size=count).astype(d) for n, d in enumerate(DTYPES)}
    sp.write_paged(columns, folder, **options)
    return columns


@pytest.mark.parametrize("remote", [False, True])
def test_batches_hold_the_stored_values(tmp_path, remote):
    columns = write(tmp_path / "bucket", 20_000, shard_bytes=500_000)
    with file_server(tmp_path) as server:
        storage = {"storage_options": s3_options(server.url), "cache_dir": tmp_path / "cache"}
        shards = sp.list_shards("s3://bucket" if remote else tmp_path / "bucket", **storage)
        batches = list(
            shards.shuffle_shards().read_paged(index_field="at").shuffle(9000).batch(8192)
        )
    assert sum(len(batch["at"]) for batch in batches) == 20_000
    for batch in batches:
        assert list(batch) == [*columns, "at"]
        for name, values in columns.items():
            np.testing.assert_array_equal(batch[name], values[batch["at"]])
            assert batch[name].numpy().dtype == values.dtype


def test_the_laws_hold(tmp_path):
    write(tmp_path, 50, shard_bytes=1000)
    check_laws(sp.list_shards(tmp_path).read_paged().shuffle(20).batch(4))


def test_a_damaged_page_is_found_in_any_field(tmp_path):
    columns = write(tmp_path, 50_000)
    (path,) = tmp_path.glob("*.pages")
    data = bytearray(path.read_bytes())
    data[data.index(columns["x3"][30_000:30_100].tobytes())] ^= 1
    path.write_bytes(data)
    batches = iter(sp.list_shards(tmp_path).read_paged().batch(1000))
    assert next(batches)["x3"].tolist() == columns["x3"][:1000].tolist()
    with pytest.raises(DataError, match="checksum"):
        list(batches)
