"""Batches of several inputs are read as one, with the values and the errors of each."""

import numpy as np
import pytest
import torch
from support.chains import flat, run
from support.servers import file_server

import shardpipes as sp
from shardpipes.testing import check_laws


def write(folder, number, dtype="f4"):
    ids = range(1000 * number, 1000 * number + 300)
    rows = [{"id": n, "x": np.full(4, n, dtype), "name": str(n), "r": np.ones(n % 3)} for n in ids]
    sp.write_paged(rows, folder / str(number), shard_bytes=8000)
    return folder / str(number)


def read(source, **options):
    return sp.list_shards(source, **options).shuffle_shards().read_paged(index_field="at")


@pytest.mark.parametrize("join", [sp.mix, sp.concat])
def test_local_and_remote_inputs_give_their_own_values(tmp_path, join):
    folders = [write(tmp_path, number) for number in range(3)]
    with file_server(tmp_path) as server:
        pipe = join([*map(read, folders[:2]), read(f"{server.url}/2", cache_dir=tmp_path / "c")])
        batches = run(pipe.shuffle(500).batch(64))
    ids = flat(batches, "id")
    assert sorted(ids) == [1000 * number + n for number in range(3) for n in range(300)]
    assert flat(batches, "x") == [[n] * 4 for n in ids]
    assert flat(batches, "name") == list(map(str, ids))
    assert flat(batches, "at") == [n % 1000 for n in ids]
    assert flat(batches, "r") == [[1] * (n % 3) for n in ids]


@pytest.mark.filterwarnings("ignore:.*was list, and is now")
def test_inputs_of_other_types_are_not_read_as_one(tmp_path):
    pipe = sp.mix([read(write(tmp_path, 0)), read(write(tmp_path, 1, "i4"))]).take(60)
    check_laws(pipe, num_workers=0)
    (batch,) = run(pipe.batch(60))
    assert batch["x"] == [[n] * 4 for n in batch["id"]]


def test_a_field_is_copied_once_for_many_batches_of_many_inputs(tmp_path, monkeypatch):
    folder, calls, copy = write(tmp_path, 0), [], torch.index_select
    pipe = sp.mix([sp.list_shards(folder).read_paged(["x"]) for _ in range(20)]).batch(50)
    pipe.peek()  # the first copy of a process also tries torch out
    monkeypatch.setattr(torch, "index_select", lambda *a, **k: calls.append(1) or copy(*a, **k))
    assert len(list(pipe)) == 120 and 1 <= len(calls) <= 3


def test_errors_name_the_input_that_they_come_from(tmp_path):
    folders = [write(tmp_path, number) for number in range(2)]
    pipe = sp.mix([sp.list_shards(folder).read_paged(["id", "x"]) for folder in folders])
    with pytest.raises(ZeroDivisionError) as caught:
        list(pipe.map(lambda sample: 1 / (sample["id"] - 1017)))
    assert (
        str(folders[1]) in caught.value.__notes__[0] and "number 17 " in caught.value.__notes__[0]
    )

    shard = next(iter(sp.list_shards(folders[1]))).path
    with open(shard, "r+b") as file:
        file.seek(file.read().index(np.full(4, 1005, "f4").tobytes()))
        file.write(b"oops")
    with pytest.raises(sp.DataError, match=f"{shard}.*checksum"):
        list(sp.mix([sp.list_shards(folder).read_paged(["x"]) for folder in folders]).batch(64))
