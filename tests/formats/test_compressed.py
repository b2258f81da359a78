"""Every framing that the compression tools write, for tars and for MDS."""

import bz2
import gzip
import io
import lzma
import shutil
import struct
import subprocess

import numpy as np
import pytest
import zstandard
from support.peer_writers import tar_bytes

import shardpipes as sp
from shardpipes.formats.compressed import Inflated

VALUES = [np.random.default_rng(n).bytes(50_000) for n in range(5)]
TAR = tar_bytes([(f"{n}.bin", value) for n, value in enumerate(VALUES)])
SKIPPABLE = struct.pack("<II", 0x184D2A5E, 3) + b"abc"


def long_zstd(data):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(data) + stream.flush()


def in_parts(pack, before=b"", after=b""):
    parts = [b"", TAR[:700], TAR[700:100_000], b"", TAR[100_000:]]
    return b"".join(before + pack(part) + after for part in parts)


FRAMINGS = {
    "gz members": lambda: in_parts(gzip.compress) + bytes(100),
    "bz2 streams": lambda: in_parts(bz2.compress),
    "xz streams": lambda: in_parts(lzma.compress),
    "xz padded": lambda: in_parts(lzma.compress, after=bytes(4)),
    "xz padded at length": lambda: in_parts(lzma.compress, after=bytes(200_000)),
    "zstd frames": lambda: in_parts(zstandard.compress),
    "zstd skippable": lambda: in_parts(zstandard.compress, SKIPPABLE, SKIPPABLE),
    "zstd long": lambda: long_zstd(TAR),
}
TOOLS = [
    *("gz pigz -i", "gz bgzip", "bz2 pbzip2 -b1", "bz2 lbzip2 -1"),
    *("xz xz -1 -T2 --block-size=65536", "zstd pzstd -q -c", "zstd zstd -q --long=31"),
]


def check(data, codec, folder):
    (folder / "a.tar").write_bytes(data)
    assert [sample["bin"] for sample in sp.list_shards(folder).read_tar()] == VALUES
    stream = Inflated(io.BytesIO(data), codec, "shard.mds")  # as an MDS shard is unpacked
    assert b"".join(iter(lambda: stream.read(1 << 20), b"")) == TAR


@pytest.mark.parametrize("framing", FRAMINGS)
def test_framings(framing, tmp_path):
    check(FRAMINGS[framing](), framing.split()[0], tmp_path)


@pytest.mark.parametrize("tool", TOOLS)
def test_the_tools_own_files(tool, tmp_path):
    codec, *command = tool.split()
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    check(subprocess.check_output(command, input=TAR), codec, tmp_path)


@pytest.mark.parametrize("ending", [b"junk" * 8, lzma.compress(b"")[:-5]])
def test_damage_after_a_whole_xz_stream_is_named(ending, tmp_path):
    (tmp_path / "a.tar.xz").write_bytes(lzma.compress(TAR) + bytes(4) + ending)
    with pytest.raises(sp.DataError, match="cannot be decompressed as xz"):
        list(sp.list_shards(tmp_path).read_tar())
