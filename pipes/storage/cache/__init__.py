"""The disk cache that a user's processes share on one machine.

It is in `<cache_dir>/shardpipes-v2-<uid>/`, which only its owner can access:

    usage             the bytes in use, as a little-endian u64; a hint, which eviction corrects
    evicting          locked by the one who evicts
    XX/KEY.made       an entry: see `entry`
    XX/KEY.part       locked while that is being made; under a random key, its bytes so far
    XX/KEY.N          segment N of a remote object: see `remote.segments`

Any of these may be deleted at any time. Locks end with the process that holds them, and only avoid
repeated work: if they fail, or do not reach another machine, the data is still correct.
"""

from .interface import Cache, key_of, open_cache

__all__ = ["Cache", "key_of", "open_cache"]
