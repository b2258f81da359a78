"""`cache()`: a fixed chain, computed once and then read as a paged dataset.

A store is a folder with these files:

    description.json   what the samples were computed from, and their fields
    *.journal          samples in the order in which one process computed them
    key                the key in the names of the dataset's shards, once those are being written
    *.lock             locks, which only save work: where they fail, the samples stay right

Once the journals hold every sample, they are copied into the dataset and deleted.
"""

from .stage import Cached

__all__ = ["Cached"]
