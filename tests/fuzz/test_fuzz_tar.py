import contextlib
import gzip
import tarfile

import numpy as np
import pytest
from support.peer_writers import (
    SCALE,
    cap_memory,
    dali_index,
    mutated,
    numbered,
    replace,
    tar_bytes,
)
from support.reading import shards_of

from shardpipes import DataError, index_tar

pytestmark = pytest.mark.fuzz
memory_cap = pytest.fixture(cap_memory, autouse=True)

MEMBERS = [*numbered(range(2)), ("d" * 90 + "/" + "é" * 30 + ".txt", b"long")]


def read(path, **options):
    """The samples, or None if the file is refused."""
    with contextlib.suppress(DataError):
        return list(shards_of(path).read_tar(**options))


def headers_of(data):
    blocks = range(0, len(data), 512)
    return [at for at in blocks if data[at + 257 : at + 262] == b"ustar"]


def test_a_damaged_header_is_never_delivered(tmp_path):
    rng, path, data = np.random.default_rng(0), tmp_path / "a.tar", tar_bytes(MEMBERS)
    replace(path, data)
    sound = read(path)
    places = [at + n for at in headers_of(data) for n in range(504)]  # none spills over
    for _ in range(100 * SCALE):
        replace(path, mutated(data, rng, places))
        assert read(path) in (None, sound) and read(path, index=False) in (None, sound)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_scan_and_stream_agree_on_headers_with_a_mended_checksum(format, tmp_path):
    rng, path, data = np.random.default_rng(1), tmp_path / "a.tar", tar_bytes(MEMBERS, format)
    headers = headers_of(data)
    places = [at + n for at in headers for n in (*range(10), *range(124, 136), 156, 257, 345)]
    places += range(headers[-2] + 512, headers[-2] + 560)  # the long name's record
    for _ in range(100 * SCALE):
        changed = bytearray(mutated(data, rng, places))
        for at in (at for at in headers if at + 512 <= len(changed)):
            changed[at + 148 : at + 156] = b" " * 8
            changed[at + 148 : at + 155] = b"%06o\0" % sum(changed[at : at + 512])
        replace(path, changed)
        assert read(path, index=False) in (None, read(path))


def test_a_damaged_gzip_is_never_delivered(tmp_path):
    rng, path = np.random.default_rng(2), tmp_path / "a.tar.gz"
    data = gzip.compress(tar_bytes(MEMBERS), mtime=0)
    replace(path, data)
    sound = read(path)
    for _ in range(100 * SCALE):
        replace(path, mutated(data, rng))
        assert read(path) in (None, sound)


def test_a_damaged_index_is_never_believed(tmp_path):
    rng, path, index = np.random.default_rng(3), tmp_path / "a.tar", tmp_path / "a.tar.sp.idx"
    replace(path, tar_bytes(MEMBERS))
    index_tar(path)
    sound, data = read(path), index.read_bytes()
    for _ in range(120 * SCALE):
        replace(index, changed := mutated(data, rng))
        assert read(path) == (sound if changed == data else None)


def test_a_damaged_dali_index_is_never_believed(tmp_path):
    rng, path = np.random.default_rng(4), tmp_path / "a.tar"
    replace(path, tar_bytes(numbered(range(4))))
    sound, index = read(path), dali_index(path)
    data = index.read_bytes()
    for _ in range(120 * SCALE):
        replace(index, changed := mutated(data, rng))
        # Only a short ASCII name can be compared with the member's own header.
        assert read(path) in (None, sound) or not changed.isascii()
