"""The workers of `loader("auto")` follow from this rank's share of the cores."""

import os
from pathlib import Path

import pytest

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*worker processes")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """16 cores, no GPU, no launcher, and control groups under `tmp_path`."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "LOCAL_", "WORLD_SIZE", "MASTER", "OMPI", "MPI", "MV2")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    read_text = Path.read_text

    def redirected(path, *arguments, **options):
        if path == Path("/proc/self/cgroup"):
            path = tmp_path / "own"
        elif path.is_relative_to("/sys/fs/cgroup"):
            path = tmp_path / path.relative_to("/sys/fs/cgroup")
        return read_text(path, *arguments, **options)

    monkeypatch.setattr(Path, "read_text", redirected)
    return monkeypatch


def assert_has_cores(count):
    """Of more than four cores, one is left to the training loop."""
    assert sp.from_iterable(range(99)).map(abs).loader("auto").num_workers == count - (count > 4)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "900000", "cpu/cpu.cfs_period_us": "100000"}, 9),
        ({"own": "0::/job/step", "job/cpu.max": "700 100", "job/step/cpu.max": "max 100"}, 7),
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
    assert_has_cores(expected)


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
    assert_has_cores(16 // expected)


def test_a_rank_that_is_bound_to_its_own_cores_keeps_them(machine):
    machine.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    machine.setattr(os, "sched_getaffinity", lambda _: range(8))
    machine.setattr(os, "cpu_count", lambda: 64)
    assert_has_cores(8)
