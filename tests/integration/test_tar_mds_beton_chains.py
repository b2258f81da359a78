"""Other loaders' files through whole chains, DataLoader workers and HTTP."""

import functools
import gzip
import json
import resource
import shlex

import numpy as np
import pytest
import torch
import webdataset
from support.internals import set_limits
from support.peer_answers import FILES, answers, stored_array, unpack_beton
from support.peer_writers import dali_index, make_beton, make_tar, numbered, numbered_mds, tar_bytes
from support.servers import file_server
from torch.utils.data import DataLoader

import shardpipes as sp

PARTS = [range(7), range(7, 7), range(7, 50), range(50, 61)]


def tars(folder, write_index=lambda path: None):
    for number, part in enumerate(PARTS):
        write_index(make_tar(folder / f"{number}.tar", numbered(part)))
    return "{0..3}.tar", "read_tar", "cls"


def mds(folder, **options):
    numbered_mds(folder, [len(part) for part in PARTS], **options)
    return "index.json", "read_mds", "id"


def betons(folder):
    for number, part in enumerate(PARTS):
        make_beton(folder / f"{number}.beton", part)
    return "{0..3}.beton", "read_beton", "label"


KINDS = {
    "scanned tar": tars,
    "indexed tar": functools.partial(tars, write_index=sp.index_tar),
    "dali tar": functools.partial(tars, write_index=dali_index),
    "mds": mds,
    "zstd mds": functools.partial(mds, compression="zstd"),
    "beton": betons,
}


class Written:
    """Samples 0 to 60 in uneven files, one of them empty. `field` holds each one's number."""

    def __init__(self, kind, root):
        self.folder, self.cache = root / "data", root / "cache"
        self.folder.mkdir()
        self.pattern, self.reader, self.field = KINDS[kind](self.folder)

    def shards(self, source=None):
        return sp.list_shards(source or self.folder, cache_dir=self.cache)

    def read(self, shards=None, *args, **options):
        return getattr(self.shards() if shards is None else shards, self.reader)(*args, **options)

    def batches(self, rank=0, world_size=1):
        shards = self.shards().shuffle_shards().split_by_rank(rank=rank, world_size=world_size)
        return self.read(shards.split_by_worker()).shuffle(20).batch(4)

    def numbers(self, batches):
        return [int(value) for batch in batches for value in batch[self.field]]


@pytest.fixture(params=KINDS)
def data(request, tmp_path):
    return Written(request.param, tmp_path)


def test_ranks_share_every_sample_in_equal_steps(data):
    shares = [data.numbers(data.batches(rank, 3)) for rank in range(3)]
    assert [len(share) for share in shares] == [21] * 3
    assert set().union(*shares) == set(range(61))


def test_workers_resume_the_same_stream(data):
    expected = data.numbers(data.batches())
    assert expected != sorted(expected) == list(range(61))
    pipe = data.batches()
    pipe.restore(data.batches().checkpoint(0, 5))
    assert data.numbers(DataLoader(pipe, batch_size=None, num_workers=2)) == expected[20:]


@pytest.mark.slow
def test_spawned_workers(data):
    options = {"num_workers": 2, "multiprocessing_context": "spawn"}
    loader = DataLoader(data.batches(), batch_size=None, **options)
    assert data.numbers(loader) == data.numbers(data.batches())


def test_windows_open_dataset_and_conversion(data, tmp_path):
    clips = list(data.read(None, [data.field], window=sp.Window(3, stride=29)))
    assert data.numbers(clips) == [0, 1, 2, 29, 30, 31, 58, 59, 60]
    dataset = sp.open_dataset(data.folder, cache_dir=data.cache)
    assert (len(dataset), int(dataset[-1][data.field])) == (61, 60)
    source = data.read(None, ["label", "blob", "meta", "array"] if data.field == "label" else None)
    sp.write_paged(source, tmp_path / "paged")
    np.testing.assert_equal(list(sp.list_shards(tmp_path / "paged").read_paged()), list(source))


def test_http_gives_the_local_samples(data):
    with file_server(data.folder) as server:
        remote = data.read(data.shards(f"{server.url}/{data.pattern}"))
        assert len(remote) == 61
        np.testing.assert_equal(list(remote), list(data.read()))


def test_a_merged_mds_index_over_http(tmp_path):
    part = numbered_mds(tmp_path / "data/a b", [2, 3])
    index = json.loads((part / "index.json").read_text())
    for shard in index["shards"]:
        shard["raw_data"]["basename"] = "a b/" + shard["raw_data"]["basename"]
    (part / "index.json").unlink()
    (tmp_path / "data/index.json").write_text(json.dumps(index))
    with file_server(tmp_path) as server:
        pipe = sp.list_shards(f"{server.url}/data", cache_dir=tmp_path / "cache").read_mds()
        assert [sample["id"] for sample in pipe] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["wds_plain", "wds_gz", "wds_names_pax"])
def test_decoding_agrees_with_webdataset(name):
    paths = sorted(map(str, (FILES / name).glob("*.tar*")))
    theirs = webdataset.WebDataset(paths, shardshuffle=False).decode("torchrgb8")
    ours = list(sp.list_shards(FILES / name / "*.tar*").read_tar().decode())
    for sample, expected in zip(ours, theirs, strict=True):
        assert sample.keys() == expected.keys() - {"__url__", "__local_path__"}
        for field, value in sample.items():
            if isinstance(value, torch.Tensor):
                assert torch.equal(value, expected[field])
            else:
                np.testing.assert_equal(value, expected[field])


def test_beton_images_decode_however_they_are_stored(tmp_path):
    source = sp.list_shards(unpack_beton("beton_mixed", tmp_path)).read_beton()
    compared = set()
    for sample, answer in zip(source.decode(), answers("beton_mixed"), strict=True):
        if "npz" in answer["image"]:
            expected = stored_array("beton_mixed", answer["image"])
            np.testing.assert_allclose(sample["image"].permute(1, 2, 0).int(), expected, atol=6)
            compared.add(answer["image"]["stored"])
    assert compared == {"raw", "jpg"}
    batch = source.decode({"image": sp.CenterCrop(16)}).batch(150).peek()
    assert batch["image"].shape == (150, 3, 16, 16)


def test_mds_images_decode_and_other_columns_stay():
    sample = sp.list_shards(FILES / "mds_plain/data").read_mds().decode().peek()
    assert [sample[name].shape for name in ("jpg", "png", "pil")] == [(3, 8, 10)] * 3
    assert (sample["id"], sample["text"], sample["blob"]) == (-2, "", b"")


def test_mds_fields_leave_out_a_column_of_pickles(tmp_path):
    index = numbered_mds(tmp_path, [2]) / "index.json"
    index.write_text(index.read_text().replace('"str"', '"pkl"'))
    assert sp.open_dataset(tmp_path, fields=["id"])[1] == {"id": 1}
    assert list(sp.list_shards(tmp_path).read_mds(["id"])) == [{"id": 0}, {"id": 1}]


def test_streamed_files_are_shared_out_whole(tmp_path):
    for number, part in enumerate(PARTS):
        (tmp_path / f"{number}.tar.gz").write_bytes(gzip.compress(tar_bytes(numbered(part))))
    pipe = sp.list_shards(tmp_path).shuffle_shards().split_by_worker().read_tar(["cls"]).decode()
    loader = DataLoader(pipe.batch(8), batch_size=None, num_workers=2)
    assert sorted(torch.cat([batch["cls"] for batch in loader]).tolist()) == list(range(61))
    with pytest.raises(TypeError):
        len(pipe)


def test_a_command_streams_and_its_failure_surfaces(tmp_path):
    command = "pipe:cat " + shlex.quote(str(make_tar(tmp_path / "a.tar", numbered(range(3)))))
    assert len(list(sp.list_shards(command, allow_commands=True).read_tar())) == 3
    with pytest.raises(sp.DataError):
        list(sp.list_shards(command + "; exit 3", allow_commands=True).read_tar())


@pytest.mark.parametrize("reader", ["read_tar", "read_mds"])
def test_more_shards_than_descriptors(reader, tmp_path, monkeypatch):
    set_limits(monkeypatch, tar_scan_budget=0)
    if reader == "read_mds":
        numbered_mds(tmp_path, [1] * 400)
    else:
        for number in range(400):
            dali_index(make_tar(tmp_path / f"{number}.tar", numbered([number])))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        pipe = getattr(sp.list_shards(tmp_path).shuffle_shards(), reader)().batch(400)
        assert len(set(pipe.peek()["text" if reader == "read_mds" else "txt"])) == 400
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
