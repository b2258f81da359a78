"""Finds this process's rank and the world size, from torch.distributed or the environment."""

import functools
import os
import re
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import UsageError

_MPI_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
_MODEL_AXES = ("tp", "cp", "pp", "tensor_parallel", "context_parallel", "pipeline_parallel")
_STORE_TIMEOUT = timedelta(seconds=5)


class _Parent(NamedTuple):
    on_machine: int = 1
    place: tuple[int, int] | None = None
    store: tuple[Any, ...] | None = None


_parent = _Parent()
_data_parallel: tuple[int, int] | None = None


def set_data_parallel(place: tuple[int, int] | None) -> None:
    """Record a trainer's data-parallel (rank, world size). Model-parallel peers share one."""
    global _data_parallel
    _data_parallel = place


def of_job() -> tuple[int, int] | None:
    """Get the global (rank, world size), or None if torch.distributed is not running."""
    is_running = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_running else None


def of_group(group: Any = None) -> tuple[int, int] | None:
    """Get (rank, size) in a process group, by default among the data-parallel ranks."""
    if (job := of_job()) is None:
        return None
    if group is None:
        return _data_parallel or _under_accelerate(*job)
    if (rank := dist.get_rank(group)) < 0:
        raise UsageError("this process is not in the group given to split_by_rank()")
    return rank, dist.get_world_size(group)


def of_mesh(mesh: Any) -> tuple[int, int]:
    """Get (rank, size) among all members of a `DeviceMesh`."""
    for name in mesh.mesh_dim_names or ():
        if name in _MODEL_AXES and mesh[name].size() > 1:
            raise UsageError(
                f"the ranks along the axis {name!r} hold parts of one model, and need equal "
                "batches. Give split_by_rank() only the data-parallel axes, as in mesh['dp']."
            )
    members = mesh.mesh.flatten().tolist()
    if dist.get_rank() not in members:
        raise UsageError("this process is not in the mesh given to split_by_rank()")
    return members.index(dist.get_rank()), len(members)


def _under_accelerate(rank: int, world: int) -> tuple[int, int]:
    """Find the data-parallel rank under Accelerate, where ranks that share a batch are adjacent."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    config = state and state._shared_state.get("parallelism_config")
    peers = config.tp_size * config.cp_size if config else 1
    return rank // peers, world // peers


def of_environment() -> tuple[int, int]:
    """Get (rank, world size) from RANK and WORLD_SIZE."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE") or "1"
    if world_size == "1" and not rank:
        return 0, 1
    if not (rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise UsageError(
            f"RANK={rank!r} and WORLD_SIZE={world_size!r} in the environment name no rank. Set "
            "both, start torch.distributed, or pass rank= and world_size= to split_by_rank()."
        )
    return int(rank), int(world_size)


def several() -> bool:
    """Tell whether this job has more than one data-parallel rank."""
    found = of_group()
    return found[1] > 1 if found else os.environ.get("WORLD_SIZE", "") not in ("", "0", "1")


def own() -> tuple[int, int]:
    """Get this process's data-parallel (rank, world size)."""
    return of_group() or _parent.place or of_environment()


def store_address() -> tuple[Any, ...] | None:
    """Return the (host, port) or path of the job's key-value store, if it is known to run."""
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and host and port:
        return host, port  # torchrun's store, which exists before the process group
    if not of_job():
        return _parent.store
    found: Any = dist.distributed_c10d._get_default_store()
    while hasattr(found, "underlying_store"):
        found = found.underlying_store
    if hasattr(found, "port"):
        return found.host, found.port
    return (found.path,) if hasattr(found, "path") else None


def store() -> Any:
    """Connect to the job's key-value store. Return None if there is none to reach."""
    address = store_address()
    return address and _connect(address, os.getpid(), id(dist.group.WORLD))


@functools.lru_cache(1)
def _connect(address: tuple[Any, ...], pid: int, group: int) -> Any:
    stores: Any = dist
    try:
        if len(address) == 1:
            return stores.FileStore(*address)
        return stores.TCPStore(*address, timeout=_STORE_TIMEOUT)
    except dist.DistError:  # the rank that holds it has ended
        return None


def restart_key(name: str) -> str:
    """Make a key for this attempt of the job: torchrun's store outlives a restart."""
    return f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"


def store_key(name: str) -> str:
    return f"shardpipes/{restart_key(name)}"


def first_value(name: str, value: str) -> str | None:
    """Get the value that the first rank stored under `name`. None if ranks have no store."""
    if not (several() or (of_job() or (0, 1))[1] > 1):
        return value
    found = store()
    return found and str(found.compare_set(f"shardpipes/{name}", "", value).decode())


def on_machine() -> int:
    """How many ranks share this machine. It asks no other rank, so it may be an estimate."""
    if count := _number("LOCAL_WORLD_SIZE") or of_scheduler():
        return count
    # Lightning's launcher and mp.spawn tell only the size of the whole job.
    found = of_job()
    world = found[1] if found else _number("WORLD_SIZE")
    if world <= 1:
        return _parent.on_machine
    master = os.environ.get("MASTER_ADDR", "localhost")
    if master in ("localhost", "::1") or master.startswith("127."):
        return world
    return min(world, max(torch.cuda.device_count(), _number("LOCAL_RANK") + 1))


def of_scheduler() -> int | None:
    """How many tasks mpirun or srun started on this machine, if more than one."""
    counts = [_number(name) for name in _MPI_LOCAL_SIZES]
    node = _number("SLURM_NODEID")
    # As in "8(x3),4": eight tasks on each of three nodes, and four on the next.
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout):
        if (node := node - int(nodes or 1)) < 0:
            counts.append(int(tasks))
            break
    return next((count for count in counts if count > 1), None)


class Placement:
    """A process's rank and the number of ranks on its machine, each looked up on first use."""

    @functools.cached_property
    def ranks(self) -> tuple[int, int]:
        """The data-parallel (rank, world size)."""
        return own()

    @functools.cached_property
    def on_machine(self) -> int:
        return on_machine()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the results, since a spawned worker has no process group to ask."""
        return _inherit, (_Parent(self.on_machine, of_group(), store_address()),)


def _inherit(parent: _Parent) -> Placement:
    global _parent
    _parent = parent
    return Placement()


def _number(variable: str) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else 0
