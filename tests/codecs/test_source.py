"""Decoders that seek get each value as a file, and little else of it is fetched."""

import contextlib
import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.servers import file_server

import shardpipes as sp
from shardpipes.extend import Decoder, FieldSpec, Source

COUNT, SIZE, MIDDLE = 6, 2 << 20, 1_000_003
VALUES = [np.random.default_rng(number).bytes(SIZE + number) for number in range(COUNT)]
EXPECTED = sorted(value[MIDDLE : MIDDLE + 8] for value in VALUES)


class Middle(Decoder):
    seeks = True
    spec = FieldSpec(np.dtype("uint8"), (8,))

    def decode(self, source, key, out=None):
        assert isinstance(source, Source) and source.tell() == 0
        source.seek(MIDDLE)
        with contextlib.suppress(Exception):  # as a C library's callback does
            source.readinto(out)
        return out


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("www")
    sp.write_paged(({"data": v, "n": n} for n, v in enumerate(VALUES)), root / "paged")
    with tarfile.open(root / "a.tar", "w") as tar:
        for number, value in enumerate(VALUES):
            (root / f"{number}.bin").write_bytes(value)
            info = tarfile.TarInfo(f"{number}.data")
            info.size = len(value)
            tar.addfile(info, io.BytesIO(value))
    sp.index_tar(root / "a.tar")
    table = pa.table({"data": VALUES})
    pq.write_table(table, root / "a.parquet", compression="none", use_dictionary=False)
    (root / "list.csv").write_text("file\n" + "".join(f"{n}.bin\n" for n in range(COUNT)))
    return root


def samples_of(kind, root, **options):
    if kind == "files":
        files = sp.list_shards([f"{root}/{n}.bin" for n in range(COUNT)], **options)
        return files.map(lambda shard: {"data": shard})
    name = {"paged": "paged/", "tar": "a.tar", "parquet": "a.parquet"}[kind]
    return getattr(sp.list_shards(f"{root}/{name}", **options), f"read_{kind}")()


def middles(samples, **options):
    batches = samples.shuffle(COUNT).decode({"data": Middle()}, **options).batch(2)
    return sorted(row.numpy().tobytes() for batch in batches for row in batch["data"])


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize("kind", ["paged", "tar", "parquet", "files"])
def test_only_the_ends_and_what_is_read_are_fetched(root, tmp_path, kind, on_error):
    assert middles(samples_of(kind, root), on_error=on_error) == EXPECTED
    with file_server(root) as server:
        remote = samples_of(kind, server.url, cache_dir=tmp_path)
        assert middles(remote, on_error=on_error) == EXPECTED
        assert 0 < server.fetched() < COUNT * SIZE / 5


def test_listed_files_paths_and_bytes_are_sources_too(root):
    assert middles(sp.file_list(root / "list.csv", labels=False)) == EXPECTED
    assert middles(sp.from_iterable([{"data": value} for value in VALUES])) == EXPECTED
    assert Middle()(root / "0.bin").tobytes() == VALUES[0][MIDDLE : MIDDLE + 8]
    assert Source(root / "0.bin").identity == Source(root / "0.bin").identity
    assert Source(root / "0.bin").identity != Source(root / "1.bin").identity
    assert Source(b"abc").identity is None and Source(b"").read() == b""


def test_user_code_before_the_decoder_still_sees_bytes(root):
    samples = samples_of("paged", root)
    assert middles(samples.filter(lambda sample: type(sample["data"]) is bytes)) == EXPECTED
    assert middles(samples.map(bytes.__bytes__, field="data").map(abs, field="n")) == EXPECTED
    assert middles(samples.decode({"data": lambda data: data + b"!"})) == EXPECTED


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_damaged_page_stops_the_pipe_even_if_the_decoder_hides_it(tmp_path, on_error):
    sp.write_paged([{"data": value} for value in VALUES[:2]], tmp_path / "data")
    shard = max((tmp_path / "data").iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(shard.read_bytes())
    data[data.index(VALUES[0][MIDDLE : MIDDLE + 8])] ^= 1
    shard.write_bytes(data)
    with pytest.raises(sp.DataError, match="does not match its checksum"):
        middles(sp.list_shards(tmp_path / "data").read_paged(), on_error=on_error)
