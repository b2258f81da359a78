"""Files of token ids: Megatron's, llm.c's, and those without a header."""

from collections.abc import Mapping
from typing import Any

from ...storage import Shard
from ..format import Format
from ..token_headers import LLMC_MAGIC
from .megatron import index_of
from .reader import open_tokens


def _claims(shard: Shard, options: Mapping[str, Any]) -> bool:
    return options.get("dtype") is not None or shard.path.endswith(".npy") or bool(index_of(shard))


# The format has no suffix, since files of all kinds are called ".bin".
TOKENS = Format("tokens", [], LLMC_MAGIC, open_tokens, claims=_claims)

__all__ = ["TOKENS"]
