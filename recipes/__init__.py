"""Ready-made pipes for common datasets, each short enough to copy and change.

Every recipe has `train(source, batch_size, ...)`, which shuffles and yields only full batches, and
`val(source, batch_size, ...)`, which yields every sample, as many steps on each rank, and a field
`valid` that is false on repeats. `source` is whatever `list_shards` takes.

The examples of a recipe share one folder: `train` and `val` read what `prepare` wrote there.
"""
