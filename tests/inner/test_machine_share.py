"""What a process learns of its machine, where that changes nothing but its reading ahead."""

import itertools

import pytest

import shardpipes as sp
from shardpipes._util import cgroups, ranks
from shardpipes.core import readahead


def test_a_spawned_worker_learns_the_ranks_of_its_parents_group(monkeypatch):
    for name in ("LOCAL_WORLD_SIZE", "WORLD_SIZE", "MASTER_ADDR", "SLURM_STEP_TASKS_PER_NODE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ranks, "of_job", lambda: (0, 4))
    monkeypatch.setattr(ranks, "store_address", lambda: None)
    pipe = sp.from_iterable(range(4)).split_by_rank().map(lambda _: ranks.on_machine())
    assert list(pipe.loader(1, multiprocessing_context="spawn")) == [4]


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1048576"},
        {"memory.max": "max", "memory.high": "1048576"},
        {"own": "0::/job/step", "job/memory.max": "1048576", "job/step/memory.max": "max"},
        {
            "own": "3:memory:/job\n2:cpu:/other",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/job/memory.limit_in_bytes": "1048576",
        },
    ],
)
def test_a_memory_limit_bounds_reading_ahead(files, monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr(readahead, "_memory", cgroups.memory)
    hints = readahead.ReadHints(block=8, nbytes=1024)
    assert hints.suit_window(1024)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroups.memory() == 1 << 20
    assert not hints.suit_window(1024)
    assert max(itertools.islice(hints.chunk_sizes(1), 9)) == 64
