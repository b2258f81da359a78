"""What a checkpoint knows of its chain and data. It is stored, so a change needs a migration."""

from __future__ import annotations

from typing import Any

from .._util.randomness import derive
from ..core.plan import Context
from ..stages.node import Node
from ..storage import Shard
from ..storage.remote.hub_catalog import commits_of
from .elastic import ElasticLayout


def fingerprint(chain: Node, ctx: Context) -> dict[str, Any]:
    """The data, and every argument that decides the order, but for those of `layout`."""
    fixed = set((ElasticLayout(chain, ctx).ordered if chain.traits.indexed else chain).nodes())
    calls = [
        stage.call(lambda f: f.compare)
        if stage in fixed or not stage.resizable
        else f"{stage.name}()"
        for stage in chain.nodes()
        if stage.in_fingerprint
    ]
    hub = {"hub": commits} if (commits := commits_of(shards_of(chain))) else {}
    return {"data": data_of(chain), "chain": calls, **hub}


def data_of(chain: Node) -> str:
    identities = (stage.identity() for stage in chain.nodes())
    return f"{derive(*(key for key in identities if key is not None)):016x}"


def shards_of(chain: Node) -> list[Shard]:
    return [shard for stage in chain.nodes() for shard in stage.shards]


def details(chain: Node) -> list[dict[str, str]]:
    """For each stage of the fingerprint, short keys of what its text does not show."""
    return [
        {name: f"{key:016x}"[:12] for name, key in stage.details.items()}
        for stage in chain.nodes()
        if stage.in_fingerprint
    ]


def layout(chain: Node, ctx: Context) -> list[int]:
    """The number of ranks, and the sizes that may change between a checkpoint and its restore."""
    return ElasticLayout(chain, ctx).layout() if chain.traits.indexed else [chain.count_ranks(ctx)]
