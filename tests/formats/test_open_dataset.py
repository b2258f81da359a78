import pickle
import threading

import numpy as np
import pytest
import torch
from support.npy import chunks, values
from support.peer_answers import FILES, answers, unpack_beton
from support.servers import file_server
from torch.utils.data import DataLoader, DistributedSampler

from shardpipes import UsageError, Window, open_dataset, write_paged

X, Y = values((10, 4)), np.arange(10)


@pytest.fixture(scope="module", params=["npy", "paged"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    if request.param == "paged":
        write_paged([{"x": x, "y": int(y)} for x, y in zip(X, Y, strict=True)], folder)
        return open_dataset(folder)
    chunks(folder / "x", X, [3, 7])
    chunks(folder / "y", Y, [10])
    return open_dataset({"x": folder / "x", "y": folder / "y"})


def labels(samples):
    return samples["y"] if isinstance(samples, dict) else [labels(part) for part in samples]


def test_sizes_and_iteration(dataset):
    assert len(dataset) == dataset.size == 10
    assert dataset.nbytes > X.nbytes and dataset.fields == ("x", "y")
    assert repr(dataset).startswith("<10 samples of x, y in ")
    assert labels(list(pickle.loads(pickle.dumps(dataset)))) == list(range(10))
    np.testing.assert_array_equal(dataset[4]["x"], X[4], strict=True)
    assert dataset[4]["x"].flags.writeable and type(dataset[4]["y"]) is int


@pytest.mark.parametrize(
    "index",
    [
        *(0, -1, -10, np.uint8(3), np.int8(-2), np.array(5)),
        *np.s_[:, 2:5, ::-3, -3:99, 5:2, : 10**30],
        *([], [9, -1, 0], range(2, 6), np.array([[1, 2], [-3, 4]]), np.array([7], np.uint64)),
        *(Y % 3 == 0, [False] * 10, torch.tensor([4, 1])),
    ],
)
def test_indexes_mean_what_they_do_in_numpy(dataset, index):
    assert labels(dataset[index]) == Y[index].tolist()


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *((i, IndexError) for i in (10, -11, 10**30, [0, 10], np.uint64(2**64 - 1), [True])),
        *((i, TypeError) for i in (1.0, "x", None, True, [0.5], (1, 2))),
    ],
)
def test_bad_indexes(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


def test_a_stock_loader_with_a_distributed_sampler(dataset):
    seen = []
    for rank, workers in enumerate([0, 2]):
        sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
        for batch in DataLoader(dataset, batch_size=2, sampler=sampler, num_workers=workers):
            np.testing.assert_array_equal(batch["x"], X[batch["y"].numpy()])
            seen += batch["y"].tolist()
    assert sorted(seen) == list(range(10))


def test_peers_files_are_detected_and_open_together(tmp_path):
    sources = {
        "wds_plain": FILES / "wds_plain/shard-*",
        "mds_zstd": FILES / "mds_zstd/data",
        "beton_mixed": unpack_beton("beton_mixed", tmp_path),
    }
    opened = {name: open_dataset(source, index_field="at") for name, source in sources.items()}
    for name, dataset in opened.items():
        assert len(dataset) == len(answers(name))
        assert dataset[-1]["at"] == len(dataset) - 1
        np.testing.assert_equal(dataset[[2, 0]], list(dataset)[2::-2])


def test_a_compressed_tar_is_refused():
    with pytest.raises(UsageError, match=r"open_dataset needs .*compressed"):
        open_dataset(FILES / "wds_gz/shard-000.tar.gz")


def test_windows_stay_within_a_field_that_is_not_delivered(tmp_path):
    np.savez(tmp_path / "a.npz", y=Y, episode=Y // 6)
    dataset = open_dataset(tmp_path, fields=["y"], window=Window(4, within="episode"))
    assert dataset.fields == ("y",)
    assert [run.tolist() for run in labels(dataset[2:])] == [[2, 3, 4, 5], [6, 7, 8, 9]]


def test_patches_follow_torchs_generator(tmp_path):
    np.arange(1000, dtype=np.uint16).tofile(tmp_path / "a.bin")
    dataset = open_dataset(tmp_path, dtype="u2", stacked=False, patch=(3,))

    def starts():
        return [dataset[0]["data"][0], *(sample["data"][0] for sample in dataset[[0, 0]])]

    torch.manual_seed(0)
    first, second = starts(), starts()
    torch.manual_seed(0)
    assert starts() == first and len({*first, *second}) == 6


def test_remote_headers_are_fetched_together(tmp_path):
    array = values((8, 6, 5))
    chunks(tmp_path / "www", array, [2, 2, 2, 2])
    others = threading.Barrier(3, timeout=20)

    def meet(method, path):
        if method == "GET" and not path.endswith("0.npy") and not met:
            others.wait()
            met.append(path)

    with file_server(tmp_path / "www") as server:
        met, server.fault = [], meet
        dataset = open_dataset(f"{server.url}/{{0..3}}.npy", cache_dir=tmp_path / "cache")
        np.testing.assert_array_equal([sample["data"] for sample in dataset], array)
    assert met and not others.broken
