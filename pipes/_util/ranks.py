"""Which of how many training processes this is."""

import os
from typing import Any

import torch.distributed as dist

from ..errors import UsageError


def of_group(group: Any = None) -> tuple[int, int] | None:
    """The rank and size of a process group, if torch.distributed is running."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    if (rank := dist.get_rank(group)) < 0:
        raise UsageError("this process is not in the group given to split_by_rank()")
    return rank, dist.get_world_size(group)


def of_environment() -> tuple[int, int]:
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
    """Whether this job has more than one rank."""
    found = of_group()
    return found[1] > 1 if found else os.environ.get("WORLD_SIZE", "") not in ("", "0", "1")
