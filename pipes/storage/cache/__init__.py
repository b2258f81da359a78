"""The disk cache that a user's processes share on one machine.

It lies in `<cache_dir>/shardpipes-v2-<uid>/`, which only its owner may enter:

    usage             the bytes in use, as a little-endian u64; a hint, which eviction corrects
    evicting          locked by the one who evicts
    XX/KEY.made       an entry: see `entry`
    XX/KEY.part       locked while that is being made; under a random key, its bytes so far
    XX/KEY.N          segment N of a remote object: see `remote.segments`

Any of these may be deleted at any time. Locks die with their holder, and only save work: where they
fail, or do not reach another machine, the bytes stay right.
"""

from .interface import Cache, key_of, open_cache

__all__ = ["Cache", "key_of", "open_cache"]
