"""Whole chains on remote data: the same batches as from a local copy, for few bytes."""

import itertools
import multiprocessing
import resource
import shutil
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.buckets import s3_client
from support.peer_answers import FILES, unpack_beton
from support.servers import file_server, proxy, s3_options, seaweedfs
from torch.utils.data import DataLoader

import shardpipes as sp

COUNT, ROW = 1024, 64_000
TOTAL = COUNT * ROW


def samples(count, size):
    rng = np.random.default_rng(0)
    for number in range(count):
        yield {"blob": rng.bytes(int(rng.integers(size // 2, size * 3 // 2))), "number": number}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("www") / "bucket"
    sp.write_paged(samples(200, 3000), root / "paged", shard_bytes=200_000)
    sp.write_paged(samples(COUNT, ROW), root / "large", shard_bytes=TOTAL // 5)
    (root / "npy").mkdir()
    for number in range(3):
        np.save(root / f"npy/{number}.npy", np.random.default_rng(number).random((50, 700)))
    (root / "beton").mkdir()
    unpack_beton("beton_arrays", root / "beton")
    for name in ("mds_plain", "mds_zstd"):
        shutil.copytree(FILES / name / "data", root / name)
    for name in ("wds_plain", "wds_gz"):
        shutil.copytree(FILES / name, root / name, ignore=shutil.ignore_patterns("expected.*"))
    return root


@pytest.fixture(scope="module")
def weed(data, tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("weed")) as url:
        client = s3_client(url)
        for path in data.glob("*/*"):
            client.put_object(
                Bucket="bucket", Key=str(path.relative_to(data)), Body=path.read_bytes()
            )
        yield url


@pytest.fixture(params=["http", pytest.param("s3", marks=pytest.mark.s3)])
def remote(request, data, tmp_path):
    s3 = request.param == "s3"
    with proxy(request.getfixturevalue("weed")) if s3 else file_server(data.parent) as server:
        root = "s3://bucket" if s3 else f"{server.url}/bucket"
        keywords = {"cache_dir": tmp_path, "storage_options": s3_options(server.url) if s3 else {}}

        def shards(name, **more):
            return sp.list_shards(f"{root}/{name}", **{**keywords, **more})

        yield SimpleNamespace(server=server, root=root, keywords=keywords, shards=shards, s3=s3)


def chain(shards, reader="read_paged", buffer=128, rank=0, world_size=1, block=16):
    """With `block`, windows are as small as they are asked for, and so a part of this data."""
    shards = shards.shuffle_shards(block=block).split_by_rank(rank=rank, world_size=world_size)
    return getattr(shards.split_by_worker(), reader)().shuffle(buffer).batch(16)


def plain(value, hidden=("__url__",)):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items() if name not in hidden}
    if isinstance(value, list):
        return [plain(part) for part in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return str(value.dtype), tuple(value.shape), np.asarray(value).tobytes()
    return value


def epoch(pipe, workers=0, **options):
    loader = DataLoader(pipe, batch_size=None, num_workers=workers, **options)
    return [plain(batch) for batch in loader]


def size_of(batches):
    return sum(len(blob) for batch in batches for blob in batch["blob"])


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("paged", "read_paged"),
        ("npy/{0..2}.npy", "read_npy"),
        ("beton/beton_arrays.beton", "read_beton"),
        ("mds_plain", "read_mds"),
        ("mds_zstd", "read_mds"),
        ("wds_plain/shard-{000..002}.tar", "read_tar"),
        ("wds_plain/shard-000.tar", "read_tar"),
        ("wds_gz/shard-000.tar.gz", "read_tar"),
    ],
)
def test_every_format_gives_the_local_batches(remote, data, name, reader):
    faults = itertools.cycle([None, "cut", None, None, 503, None, None])
    remote.server.fault = lambda method, path: next(faults) if method == "GET" else None
    expected = epoch(chain(sp.list_shards(data / name, **remote.keywords), reader))
    assert expected
    assert epoch(chain(remote.shards(name), reader)) == expected


def test_open_dataset(remote, data):
    ids = [199, 3, 77, 3]
    dataset = sp.open_dataset(f"{remote.root}/paged", **remote.keywords)
    assert plain(dataset[ids]) == plain(sp.open_dataset(data / "paged")[ids])


@pytest.mark.parametrize("workers", [0, 3])
def test_a_rank_fetches_its_share_and_no_more(remote, data, workers):
    pipe = chain(remote.shards("large"), rank=1, world_size=4)
    pipe.set_epoch(0)
    batches = epoch(pipe, workers)
    assert batches == epoch(chain(sp.list_shards(data / "large"), rank=1, world_size=4))
    assert size_of(batches) < remote.server.fetched() < 1.2 * size_of(batches)
    assert workers or len(remote.server.log) < 128  # far fewer requests than samples


def test_the_fields_of_a_window_share_long_requests(tmp_path):
    rng = np.random.default_rng(0)
    fields = {name: rng.integers(0, 255, (400, 40_000), np.uint8) for name in "ab"}
    sp.write_paged(fields, tmp_path / "set")
    with file_server(tmp_path) as server:
        shards = sp.list_shards(f"{server.url}/set", cache_dir=tmp_path / "cache")
        assert epoch(chain(shards, buffer=400)) == epoch(
            chain(sp.list_shards(tmp_path / "set"), buffer=400)
        )
    assert len(server.log) < 20 and server.fetched() < 33_000_000


def test_the_second_epoch_fetches_nothing(remote):
    pipe = chain(remote.shards("large"))
    first = epoch(pipe, 2)
    remote.server.log.clear()
    assert epoch(pipe, 2) != first
    assert not remote.server.log
    assert epoch(chain(remote.shards("large"))) == first
    assert not remote.server.fetched(".pages")


def test_resuming_fetches_nothing_from_finished_windows(remote, data):
    pipe = chain(remote.shards("large"))
    pipe.resume(0, 48)
    batches = epoch(pipe, 2)
    assert batches == epoch(chain(sp.list_shards(data / "large")))[48:]
    assert remote.server.fetched() < 1.2 * size_of(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_cache_smaller_than_the_dataset(remote, data, workers):
    pipe = chain(remote.shards("large", cache_bytes=TOTAL // 3), buffer=96)
    local = chain(sp.list_shards(data / "large"), buffer=96)
    for _ in range(2):
        remote.server.log.clear()
        assert epoch(pipe, workers) == epoch(local)
        assert remote.server.fetched() < 1.2 * TOTAL
    stored = remote.keywords["cache_dir"].glob("*/*/*")
    assert sum(path.stat().st_blocks * 512 for path in stored) < 1.02 * TOTAL / 3


def test_a_cache_smaller_than_a_window_gets_little_more_than_the_samples(remote, data):
    pipe = chain(remote.shards("large", cache_bytes=TOTAL // 3), block=None)
    assert epoch(pipe) == epoch(chain(sp.list_shards(data / "large"), block=None))
    assert remote.server.fetched() < 1.6 * TOTAL


@pytest.mark.parametrize("buffer", [None, 64])
@pytest.mark.parametrize("batch", [None, 16])
def test_reading_ahead_fits_the_cache_whatever_else_is_read(remote, buffer, batch):
    shards = remote.shards("large", cache_bytes=TOTAL // 3)
    pipe = shards.shuffle_shards().read_paged()
    pipe = pipe.shuffle(buffer) if buffer else pipe
    items = iter(pipe.batch(batch) if batch else pipe)
    next(items)
    time.sleep(0.2)  # reading ahead gets the time to go too far
    assert len(list(shards.shuffle_shards(block=1, seed=1).read_paged().take(24))) == 24
    time.sleep(0.2)
    assert remote.server.fetched() < TOTAL // 4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods(remote, data, method):
    batches = epoch(chain(remote.shards("paged")), 2, multiprocessing_context=method)
    assert batches == epoch(chain(sp.list_shards(data / "paged")))


def test_writing_to_a_bucket(remote, data):
    if not remote.s3:
        with pytest.raises(sp.PipeError, match="web server"):
            sp.write_paged(samples(1, 10), f"{remote.root}/new")
        return
    name, options = uuid.uuid4().hex, remote.keywords["storage_options"]
    url = f"{remote.root}/{name}"
    sp.write_paged(samples(200, 3000), url, shard_bytes=200_000, storage_options=options, workers=2)
    assert epoch(chain(remote.shards(name))) == epoch(chain(sp.list_shards(data / "paged")))


def _read_many(url, cache):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    pipe = chain(sp.list_shards(url + "/{0..9999}.npy", cache_dir=cache), "read_npy", 2000)
    assert sorted(n for batch in pipe for n in batch["data"].tolist()) == list(range(20_000))
    assert len(list(Path("/proc/self/task").iterdir())) < 16


@pytest.mark.slow
def test_ten_thousand_shards_with_few_descriptors(tmp_path):
    for number in range(10_000):
        np.save(tmp_path / f"{number}.npy", np.arange(2) + 2 * number)
    with file_server(tmp_path) as server:
        context = multiprocessing.get_context("spawn")
        child = context.Process(target=_read_many, args=(server.url, tmp_path / "cache"))
        child.start()
        child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("world_size", [1, 2])
def test_the_windows_of_a_short_pass_share_long_requests(remote, data, world_size):
    batches = epoch(chain(remote.shards("large"), buffer=64, world_size=world_size))
    assert batches == epoch(chain(sp.list_shards(data / "large"), buffer=64, world_size=world_size))
    assert remote.server.fetched() < 1.1 * size_of(batches)
    assert len(remote.server.log) < 56  # one for each block would be more
