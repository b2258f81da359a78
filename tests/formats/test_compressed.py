"""Every framing that the compression tools write, for tars and for MDS."""

import bz2
import gzip
import json
import lzma
import shutil
import struct
import subprocess

import numpy as np
import pytest
import zstandard
from support.peer_writers import make_mds, tar_bytes

import shardpipes as sp

VALUES = [np.random.default_rng(n).bytes(50_000) for n in range(5)]
TAR = tar_bytes([(f"{n}.bin", value) for n, value in enumerate(VALUES)])
SKIPPABLE = struct.pack("<II", 0x184D2A5E, 3) + b"abc"


def long_zstd(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(data) + stream.flush()


def in_parts(data, pack, before=b"", after=b""):
    parts = [b"", data[:700], data[700:100_000], b"", data[100_000:]]
    return b"".join(before + pack(part) + after for part in parts)


FRAMINGS = {
    "gz members": lambda data: in_parts(data, gzip.compress) + bytes(100),
    "bz2 streams": lambda data: in_parts(data, bz2.compress),
    "xz streams": lambda data: in_parts(data, lzma.compress),
    "xz padded": lambda data: in_parts(data, lzma.compress, after=bytes(4)),
    "xz padded at length": lambda data: in_parts(data, lzma.compress, after=bytes(200_000)),
    "zstd frames": lambda data: in_parts(data, zstandard.compress),
    "zstd skippable": lambda data: in_parts(data, zstandard.compress, SKIPPABLE, SKIPPABLE),
    "zstd long": long_zstd,
}
TOOLS = [
    *("gz pigz -i", "gz bgzip", "bz2 pbzip2 -b1", "bz2 lbzip2 -1"),
    *("xz xz -1 -T2 --block-size=65536", "zstd pzstd -q -c", "zstd zstd -q --long=31"),
]


def check(pack, codec, folder):
    (folder / "a.tar").write_bytes(pack(TAR))
    assert [sample["bin"] for sample in sp.list_shards(folder).read_tar()] == VALUES
    if codec == "xz":  # which MDS does not have
        return
    mds = make_mds(
        folder / "mds", {"bin": ("bytes", None)}, [[(v,) for v in VALUES]], None, ["sha1"]
    )
    [shard], index = mds.glob("*.mds"), json.loads((mds / "index.json").read_text())
    size = (mds / "packed").write_bytes(pack(shard.read_bytes()))
    shard.unlink()
    packed = {"basename": "packed", "bytes": size, "hashes": {}}
    index["shards"][0] |= {"compression": codec, "zip_data": packed}
    (mds / "index.json").write_text(json.dumps(index))
    samples = sp.list_shards(mds, cache_dir=folder / "cache").read_mds()
    assert [sample["bin"] for sample in samples] == VALUES


@pytest.mark.parametrize("framing", FRAMINGS)
def test_framings(framing, tmp_path):
    check(FRAMINGS[framing], framing.split()[0], tmp_path)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_tools_own_files(tool, tmp_path):
    codec, *command = tool.split()
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    check(lambda data: subprocess.check_output(command, input=data), codec, tmp_path)


@pytest.mark.parametrize("ending", [b"junk" * 8, lzma.compress(b"")[:-5]])
def test_damage_after_a_whole_xz_stream_is_named(ending, tmp_path):
    (tmp_path / "a.tar.xz").write_bytes(lzma.compress(TAR) + bytes(4) + ending)
    with pytest.raises(sp.DataError, match="cannot be decompressed as xz"):
        list(sp.list_shards(tmp_path).read_tar())
