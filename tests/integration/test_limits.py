"""Sizes that would exhaust memory are refused by name, or read in pieces."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipes as sp


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sp.from_iterable([1]).split_by_rank(lanes=2**30), "lanes .* at most 131,072"),
        (lambda: sp.Window(10**9), "size .* at most 268,435,456"),
        (lambda: sp.Window(10**7, pad_after=1), "size of a padded window .* at most 4,194,304"),
        (lambda: sp.Window(10**7, edge="repeat"), "size of a padded window"),
    ],
)
def test_arguments(make, message):
    with pytest.raises(sp.UsageError, match=message):
        make()


AT_THE_LIMITS = """
import resource, numpy as np, shardpipes as sp
np.zeros(1000, "uint16").tofile("a.bin")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
shards, most = sp.list_shards("a.bin"), 1 << 22
assert len(shards.read_tokens("uint16").split_by_rank(lanes=1 << 17).batch(4)) == 1 << 15
assert shards.read_tokens("uint16").split_by_rank(lanes=1 << 17).batch(4).peek()
window = sp.Window(most, pad_after=most - 1)
assert len(shards.read_tokens("uint16", window=window).peek()["input_ids"]) == most
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_largest_arguments_need_under_a_gibibyte():
    subprocess.run([sys.executable, "-c", AT_THE_LIMITS], check=True, timeout=120)


@pytest.mark.parametrize("index", [True, False])
def test_a_json_line_of_countless_values(tmp_path, index):
    (tmp_path / "a.jsonl").write_text('{"a": [' + "{}," * 5_000_000 + "{}]}")
    with pytest.raises(sp.DataError, match=r"a\.jsonl, line 1 .* over 1 GiB of memory"):
        sp.list_shards("a.jsonl").read_jsonl(index=index).peek()


@pytest.mark.parametrize("nested", [False, True])
def test_a_long_value_that_repeats_is_unpacked_in_pieces(nested):
    words = ["x" * 25_000, *map(str, range(500))]
    indexes = np.append(np.arange(501), np.zeros(3500)).astype("int32")
    text = pa.DictionaryArray.from_arrays(indexes, words)
    column = pa.ListArray.from_arrays(np.arange(4002, dtype="int32"), text) if nested else text
    pq.write_table(pa.table({"t": column}), "a.parquet", store_schema=False)
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := _POOLS.setdefault(nested, pa.proxy_memory_pool(usual)))
    try:
        last = sp.open_dataset("a.parquet")[4000]["t"]
    finally:
        pa.set_memory_pool(usual)
    assert last == (words[:1] if nested else words[0]) and 0 < pool.max_memory() < 64 << 20


_POOLS = {}  # a pool must outlive all that was taken from it
