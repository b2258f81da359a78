"""Fingerprints a chain and its data. Checkpoints store this, so a change needs a migration."""

from __future__ import annotations

from typing import Any

from .._util.randomness import derive
from ..core.plan import Context
from ..stages.batch import Batch
from ..stages.limit import LimitEpoch
from ..stages.node import Node
from ..stages.pack import Pack
from ..stages.sources import Items, Read, ShardList
from ..stages.split import count_ranks
from ..storage import Shard
from ..storage.remote.hub_catalog import commits_of
from .elastic import ElasticLayout


def fingerprint(chain: Node, ctx: Context) -> dict[str, Any]:
    """Identify the data and every argument that decides the order, except those in `layout`."""
    calls = calls_of(chain, ElasticLayout(chain, ctx).ordered if chain.traits.indexed else chain)
    hub = {"hub": commits} if (commits := commits_of(shards_of(chain))) else {}
    return {"data": data_of(chain), "chain": calls, **hub}


def calls_of(chain: Node, ordered: Node) -> list[str]:
    """The text of each stage. After `ordered`, the sizes of batches and epochs are left out."""
    fixed = set(ordered.nodes())
    return [
        stage.call(lambda f: f.compare)
        if stage in fixed or not isinstance(stage, Batch | LimitEpoch)
        else f"{stage.name}()"
        for stage in chain.nodes()
        if stage.facts.in_fingerprint
    ]


def data_of(chain: Node) -> str:
    sources = (stage for stage in chain.nodes() if isinstance(stage, Items | Read | Pack))
    return f"{derive(*(source.identity() for source in sources)):016x}"


def shards_of(chain: Node) -> list[Shard]:
    sources = (stage for stage in chain.nodes() if isinstance(stage, ShardList | Read))
    return [shard for source in sources for shard in source.shards]


def details(chain: Node) -> list[dict[str, str]]:
    """Hash the details of each fingerprinted stage, which its call text does not show."""
    return [
        {name: f"{key:016x}"[:12] for name, key in stage.details.items()}
        for stage in chain.nodes()
        if stage.facts.in_fingerprint
    ]


def layout(chain: Node, ctx: Context) -> list[int]:
    """The number of ranks, and the sizes that may change between a checkpoint and its restore."""
    return ElasticLayout(chain, ctx).layout() if chain.traits.indexed else [count_ranks(chain, ctx)]
