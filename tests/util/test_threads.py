"""Counting cores and ranks, and work on threads."""

import itertools
import os
import threading

import pytest

import shardpipes as sp
from shardpipes._util import cgroups, ranks, threads
from shardpipes.core import readahead


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """64 cores, no GPU, no launcher, and control groups under `tmp_path`."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "LOCAL_", "WORLD_SIZE", "MASTER", "OMPI", "MPI", "MV2")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    return monkeypatch


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"own": "0::/job/step", "job/cpu.max": "500 100", "job/step/cpu.max": "max 100"}, 5),
        (
            {
                "own": "3:memory:/other\n2:cpu,cpuacct:/job",
                "cpu/job/cpu.cfs_quota_us": "600",
                "cpu/job/cpu.cfs_period_us": "100",
            },
            6,
        ),
    ],
)
def test_quotas_limit_the_cores(files, expected, machine, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cores() == expected


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        ("", 8, 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 8, 4),
        ("WORLD_SIZE=8 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1", 0, 8),
        ("WORLD_SIZE=16 LOCAL_RANK=0 MASTER_ADDR=node0", 8, 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", 0, 4),
        ("MPI_LOCALNRANKS=2", 0, 2),
        ("SLURM_STEP_TASKS_PER_NODE=8(x3),4 SLURM_NODEID=2", 0, 8),
        ("SLURM_STEP_TASKS_PER_NODE=8(x3),4 SLURM_NODEID=3", 0, 4),
        ("SLURM_STEP_TASKS_PER_NODE=1 WORLD_SIZE=4", 0, 4),
    ],
)
def test_ranks_divide_the_machine_under_any_launcher(variables, gpus, expected, machine):
    for variable in variables.split():
        machine.setenv(*variable.split("="))
    machine.setattr("torch.cuda.device_count", lambda: gpus)
    assert ranks.on_machine() == expected
    assert threads.fair_share() == 64 // expected


def test_a_rank_that_is_bound_to_its_own_cores_keeps_them(machine):
    machine.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    machine.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert threads.fair_share() == 8


def test_a_spawned_worker_learns_the_ranks_of_its_parents_group(machine):
    machine.setattr(ranks, "of_job", lambda: (0, 4))
    machine.setattr(ranks, "store_address", lambda: None)
    pipe = sp.from_iterable(range(4)).split_by_rank().map(lambda _: ranks.on_machine())
    assert list(pipe.loader(1, multiprocessing_context="spawn")) == [4]


def test_for_each_calls_every_index_once():
    called = []
    threads.for_each(called.append, 10_000, 8)
    assert sorted(called) == list(range(10_000))


def test_for_each_runs_side_by_side_also_when_nested():
    everyone = threading.Barrier(6, timeout=60)
    threads.for_each(lambda _: threads.for_each(lambda _: everyone.wait(), 3, 3), 2, 2)
    assert not everyone.broken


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
def test_a_memory_limit_bounds_reading_ahead(files, machine, tmp_path):
    machine.setattr(readahead, "_memory", cgroups.memory)
    hints = readahead.ReadHints(block=8, nbytes=1024)
    assert hints.suit_window(1024)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroups.memory() == 1 << 20
    assert not hints.suit_window(1024)
    assert max(itertools.islice(hints.chunk_sizes(1), 9)) == 64
