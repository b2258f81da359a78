"""Questions to a reader's pipe."""

import pytest

import shardpipes as sp
from support.internals import dataset_of


def shards_of(*paths, **options):
    return sp.list_shards([str(path) for path in paths], **options)


def take(pipe, ids):
    return list(pipe.select(ids))


def batch_of(pipe, ids):
    return pipe.select(ids).batch(len(ids)).peek()


def identity(pipe):
    """What a checkpoint knows the data by."""
    return dataset_of(pipe).identity


def is_indexed(pipe):
    try:
        return len(pipe) >= 0
    except TypeError:
        return False


def why_streamed(shards, **options):
    with pytest.raises(sp.UsageError, match="need indexed shards") as refusal:
        shards.read(index_field="at", **options)
    return str(refusal.value)
