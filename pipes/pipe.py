"""The chain as users write it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch

from ._util import ranks
from ._util.validate import check_callable, check_choice, check_int, check_seed, is_a
from .codecs import ByEpoch, Decoder
from .codecs.targets.kinds import Target
from .core.collate import Collate
from .derived import DerivedMethods
from .device.mover import as_device
from .diagnosis import Check, Profile, check, profile
from .diagnosis.show import Shown, show
from .diagnosis.trace import Location, trace
from .epochs.counter import Start
from .errors import UsageError
from .loader import BatchOperation, Loader, make_loader
from .stages import batch, decode, functions, limit, shuffle, split, transfer
from .stages.damaged import damaged_files
from .stages.decode import Decoders, OnError
from .stages.files import whole_files
from .stages.map_batches import MapBatches
from .stages.node import Node
from .stages.reindex import Rebatch, Reindex
from .stages.samplers import BatchSampler, IndexedStage, Sampler
from .stages.sources import ShardList

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Pipe(DerivedMethods):
    """A chain of stages, and a plain `IterableDataset`. Start one with a source function.

    Each stage method returns a new pipe and leaves this one as it is.

    >>> import shardpipes as sp
    >>> pipe = sp.from_iterable(range(5)).map(abs).batch(2)
    >>> pipe
    from_iterable(range).map(abs).batch(2)
    >>> [batch.tolist() for batch in pipe]
    [[0, 1], [2, 3], [4]]
    """

    def _then(self, stage: Node, call: str | None = None) -> Self:
        _ = stage.details  # before its functions run
        pipe = type(self)(stage, (*self._calls, call or stage.call()))
        return pipe._following([self], stage.facts.one_to_one)

    def shuffle_shards(self, *, block: int | None = None, seed: int | None = None) -> Self:
        """A new order for each pass, the same on every rank.

        Args:
            block: Before an indexed reader, how many neighbouring samples stay together. By
                default about 1 MiB of them, and a later `shuffle` widens its window until it
                holds enough blocks to mix sorted data. With `block`, it does not.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(6)).shuffle_shards(block=2)
        >>> sorted(pipe), list(pipe) == list(pipe)
        ([0, 1, 2, 3, 4, 5], False)
        """
        block = None if block is None else check_int("block", block)
        return self._then(shuffle.ShuffleShards(self._chain, block, check_seed(seed)))

    def split_by_rank(
        self,
        *,
        remainder: Literal["pad", "drop", "keep"] | None = None,
        mask: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: ProcessGroup | DeviceMesh | None = None,
        lanes: int | None = None,
    ) -> Self:
        """This rank's share.

        By default the rank comes from torch.distributed, or else from RANK and WORLD_SIZE, when
        iteration starts.

        Args:
            remainder: What to do when items do not divide evenly: "pad" repeats some, "drop"
                leaves some out, and "keep" lets ranks differ by one. By default it pads, but a
                chain that is batched and not shuffled has shorter last batches instead.
            mask: The name of a boolean field to add, which is false on repeats.
            rank: With `world_size`, this process's place.
            world_size: The number of ranks.
            group: The data-parallel process group, or a `DeviceMesh` of the data-parallel axes.
            lanes: Cut the data into this many shares, and deal those to the ranks. At one global
                batch size, each step then has the same samples and random draws on any number
                of ranks that divides `lanes`. The remainder is that of `lanes` ranks.

        >>> import shardpipes as sp
        >>> [list(sp.from_iterable(range(5)).split_by_rank(rank=r, world_size=2)) for r in (0, 1)]
        [[0, 1, 2], [3, 4, 3]]
        """
        check_choice("remainder", remainder, None, "pad", "drop", "keep")
        if mask is not None and not isinstance(mask, str):
            raise UsageError(f"mask must be the name of a field, such as 'valid', not {mask!r}")
        if (place := _checked_place(rank, world_size)) and group is not None:
            raise UsageError("pass both rank and world_size, or else group, or none of them")
        if is_a(group, "torch.distributed.device_mesh", "DeviceMesh"):
            place, group = ranks.of_mesh(group), None
        rank, world_size = place or (None, None)
        lanes = None if lanes is None else check_int("lanes", lanes, most=split.MOST_LANES)
        by_default = remainder is None and mask is None and lanes is None
        stage = split.SplitByRank(
            self._chain, remainder or "pad", mask, rank, world_size, group, lanes, by_default
        )
        return self._then(stage)

    def split_by_worker(self) -> Self:
        """This DataLoader worker's share. An indexed chain yields the same with any workers.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(4)).split_by_worker().loader(num_workers=0))
        [0, 1, 2, 3]
        """
        return self._then(split.SplitByWorker(self._chain))

    def shuffle(self, buffer_size: int, *, seed: int | None = None) -> Self:
        """Shuffle within one window of items after another.

        Args:
            buffer_size: The items in a window. In an indexed chain the buffer holds only
                positions, so a large one costs little, and it grows to suit `shuffle_shards`.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> sorted(list(sp.from_iterable(range(8)).shuffle(4))[:4])
        [0, 1, 2, 3]
        """
        size = check_int("buffer_size", buffer_size)
        return self._then(shuffle.Shuffle(self._chain, size, check_seed(seed)))

    def decode(
        self,
        fields: Decoders | None = None,
        *,
        threads: int | None = None,
        on_error: OnError = "raise",
        seed: int | None = None,
        max_errors: int | None = None,
        allow_pickle: bool = False,
        tv_tensors: bool = False,
    ) -> Self:
        """Decode each field by its declared type or its extension.

        Args:
            fields: Decoders for some fields, such as `RandomResizedCrop(224)`, a `Decoder` of
                your own or any function. `Mask`, `InstanceMasks`, `Boxes` and `Keypoints` follow
                their image's crop. None leaves a field as it is.
            threads: By default, this process's share of the cores.
            on_error: "raise", "skip" a bad sample, or "replace" it with another, which keeps
                ranks in step.
            seed: For the decoders' random draws. By default, the chain's seed.
            max_errors: How many bad samples a worker tolerates in an epoch. By default, 100 and
                a tenth of those that it has seen.
            allow_pickle: Also load pickled fields. Only for data that you trust.
            tv_tensors: Give images, masks, boxes and keypoints in torchvision's classes.

        >>> import shardpipes as sp
        >>> samples = sp.from_iterable([{"cls": b"3", "name": b"cat"}])
        >>> samples.decode({"name": bytes.upper}).peek()
        {'cls': 3, 'name': b'CAT'}
        """
        check_choice("on_error", on_error, "raise", "skip", "replace")
        if not isinstance(fields, Mapping | None):
            raise UsageError("decode() takes a dict of decoders, such as {'image': Resize(224)}")
        for name, decoder in (fields or {}).items():
            if isinstance(decoder, type) and issubclass(decoder, Decoder | ByEpoch | Target):
                raise UsageError(f"give {name!r} an instance, such as {decoder.__name__}(...)")
            if not isinstance(decoder, ByEpoch | Target | None):
                check_callable(f"field {name!r} of decode()", decoder)
        stage = decode.Decode(
            self._chain,
            dict(fields) if fields else None,
            None if threads is None else check_int("threads", threads, 0),
            on_error,
            check_seed(seed),
            None if max_errors is None else check_int("max_errors", max_errors, 0),
            allow_pickle,
            tv_tensors,
        )
        return self._then(stage)

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        collate: Collate | None = None,
        lists: Iterable[str] = (),
    ) -> Self:
        """Batches as dicts of tensors, with strings, bytes and ragged fields as lists.

        Args:
            size: The number of samples in a batch.
            drop_last: Leave out a last batch that has fewer.
            collate: A function from a list of samples to their batch, such as `Pad()`.
            lists: Fields that are always a list, even if one batch's values could be stacked.

        >>> import shardpipes as sp
        >>> sp.from_iterable([{"x": 1, "y": 2}] * 2).batch(2, lists=["y"]).peek()
        {'x': tensor([1, 1]), 'y': [2, 2]}
        """
        collate = collate and check_callable("collate", collate)
        names = (lists,) if isinstance(lists, str) else tuple(sorted(lists, key=str))
        size = check_int("size", size)
        return self._then(batch.Batch(self._chain, size, drop_last, collate, names))

    def batch_by_length(
        self,
        max_tokens: int,
        *,
        length: str | Callable[[Any], int] = len,
        max_size: int | None = None,
        buffer_size: int = 1024,
        collate: Collate | None = None,
        seed: int | None = None,
    ) -> Self:
        """Batch items of similar length, so that count times longest is at most `max_tokens`.

        Args:
            max_tokens: The most tokens in a batch, padding included.
            length: The field whose length counts, or a function of the item.
            max_size: The most items in a batch.
            buffer_size: How many items are held and sorted at a time.
            collate: Such as `Pad()`.
            seed: For the order of the batches. By default, the chain's seed.

        >>> import shardpipes as sp
        >>> sorted(sp.from_iterable(["a", "long", "b"]).batch_by_length(4))
        [['a', 'b'], ['long']]
        """
        stage = batch.BatchByLength(
            self._chain,
            check_int("max_tokens", max_tokens),
            length if isinstance(length, str) else check_callable("length", length),
            None if max_size is None else check_int("max_size", max_size),
            check_int("buffer_size", buffer_size),
            collate and check_callable("collate", collate),
            check_seed(seed),
        )
        return self._then(stage)

    def unbatch(self) -> Self:
        """The samples of each batch.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(3)).batch(2).map(lambda batch: batch * 10).unbatch())
        [0, 10, 20]
        """
        return self._then(batch.Unbatch(self._chain))

    def limit_epoch(self, n: int) -> Self:
        """Epochs of one length.

        Each epoch continues where the last one stopped, so nothing repeats before everything has
        been seen.

        Args:
            n: The items of an epoch, summed over the workers.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(5)).limit_epoch(3)
        >>> list(pipe), list(pipe)
        ([0, 1, 2], [3, 4, 0])
        """
        return self._then(limit.LimitEpoch(self._chain, check_int("n", n)))

    def take(self, n: int) -> Self:
        """The first items of each epoch. Right after `list_shards`, the first files.

        Args:
            n: How many, at most.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(5)).take(2))
        [0, 1]
        """
        stage = limit.Take(self._chain, check_int("n", n, 0))
        if isinstance(files := self._chain, ShardList):
            return self._choose_files(files, files.items[:n], stage)
        return self._then(stage)

    def repeat(self, times: int | None = None) -> Self:
        """Several passes as one epoch, each shuffled anew.

        Args:
            times: How many. By default there is no end.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(2)).repeat(2))
        [0, 1, 0, 1]
        """
        times = None if times is None else check_int("times", times)
        return self._then(limit.Repeat(self._chain, times))

    def repeat_each(self, times: int) -> Self:
        """Each item several times in a row, each time with other patches and random numbers.

        Before `decode`, this is repeated augmentation.

        Args:
            times: How often.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(2)).repeat_each(2))
        [0, 0, 1, 1]
        """
        return self._then(limit.RepeatEach(self._chain, check_int("times", times)))

    def reindex(
        self,
        stage: IndexedStage | Sampler | BatchSampler,
        *,
        collate: Collate | None = None,
        seed: int | None = None,
    ) -> Self:
        """The items in the order that a stage of your own gives. The chain stays indexed.

        Args:
            stage: An `IndexedStage`, a `Sampler` or a `BatchSampler` of `shardpipes.extend`.
            collate: For a `BatchSampler`, as in `batch`.
            seed: By default, the chain's seed.

        >>> import shardpipes as sp
        >>> from shardpipes.extend import IndexedStage
        >>> class EveryOther(IndexedStage):
        ...     def indexes(self, count, key):
        ...         return range(0, count, 2)
        >>> list(sp.from_iterable(range(5)).reindex(EveryOther()))
        [0, 2, 4]
        """
        seed, collate = check_seed(seed), collate and check_callable("collate", collate)
        if isinstance(stage, BatchSampler):
            replacing = type(stage).peers is not BatchSampler.peers
            if not replacing and any(each.facts.replaces for each in self._chain.nodes()):
                raise UsageError(
                    f"{type(stage).__name__} follows a stage that replaces bad samples. Give it a "
                    "method peers(), which names the samples that may stand in for each."
                )
            return self._planned("reindex", lambda f: Rebatch(f, stage, seed, collate), replacing)
        if not isinstance(stage, IndexedStage | Sampler):
            raise UsageError(
                "reindex() takes an IndexedStage, a Sampler or a BatchSampler of "
                f"shardpipes.extend, not {stage!r}"
            )
        if collate is not None:
            raise UsageError("only a BatchSampler makes batches; give collate= to batch()")
        if isinstance(stage, Sampler):
            return self._planned("reindex", lambda fixed: Reindex(fixed, stage, seed))
        return self._then(Reindex(self._chain, stage, seed))

    def map(
        self,
        fn: Callable[[Any], Any],
        *,
        field: str | None = None,
        threads: int = 0,
        seed_globals: bool = False,
        unchanged: Sequence[str] = (),
    ) -> Self:
        """`fn(item)` for each item, in order.

        Args:
            fn: It must keep no state. The generators that it draws from, global or its own, are
                seeded for each item. A decoder, such as `RandomResizedCrop`, gets the item's key.
            field: Give `fn` only this field. The others are still read a batch at a time.
            threads: Run on this many threads, which helps if `fn` frees the GIL.
            seed_globals: Seed the global generators for each item, even before `fn` is seen to
                draw from them. Only a function that draws for very few items needs this.
            unchanged: Fields that `fn` passes on as they are, so that they keep their `classes`.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable([{"x": -1, "y": -2}]).map(abs, field="x"))
        [{'x': 1, 'y': -2}]
        """
        fn, threads = check_callable("map()", fn), check_int("threads", threads, 0)
        names = (unchanged,) if isinstance(unchanged, str) else tuple(unchanged)
        options: dict[str, Any] = {"seed_globals": seed_globals, "kept_fields": names}
        return self._then(functions.Map(self._chain, fn, field, threads, **options))

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        size: int | None = None,
        *,
        fields: Sequence[str] | None = None,
    ) -> Self:
        """`fn(columns)` for many samples at a time. The items stay samples.

        Args:
            fn: From a dict of columns, as `batch` makes it, to a dict of tensors, arrays or lists
                with as many rows. It must keep no state, and no row may depend on the others.
            size: The most samples in a call. In an indexed chain, a call never spans two batches.
                By default it has one batch, or 256 samples if no `batch` follows.
            fields: Give `fn` only these fields. Its result replaces them, and the others stay.

        >>> import shardpipes as sp
        >>> samples = sp.from_iterable([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
        >>> list(samples.map_batches(lambda columns: {"y": columns["x"] * 10}, fields=["x"]))
        [{'name': 'a', 'y': 10}, {'name': 'b', 'y': 20}]
        """
        size = None if size is None else check_int("size", size)
        names = None if fields is None else (fields,) if isinstance(fields, str) else (*fields,)
        if names == ():
            raise UsageError("fields names no field; leave it out to give the function all")
        return self._then(MapBatches(self._chain, check_callable("map_batches()", fn), size, names))

    def random_map(
        self,
        fn: Callable[[Any, np.random.Generator], Any],
        *,
        field: str | None = None,
        seed: int | None = None,
        threads: int = 0,
    ) -> Self:
        """`fn(item, rng)`, with a numpy generator that belongs to the item and the pass.

        Args:
            fn: It must keep no state, and draw from `rng` alone.
            field: Give `fn` only this field.
            seed: By default, the chain's seed.
            threads: Run on this many threads, which helps if `fn` frees the GIL.

        >>> import shardpipes as sp
        >>> noisy = sp.from_iterable([10]).random_map(lambda x, rng: x + rng.random())
        >>> 10 <= noisy.peek() == noisy.peek() < 11
        True
        """
        fn, threads = check_callable("random_map()", fn), check_int("threads", threads, 0)
        return self._then(functions.RandomMap(self._chain, fn, field, threads, check_seed(seed)))

    def filter(self, fn: Callable[[Any], Any]) -> Self:
        """Some of the items, as a stream. Right after `list_shards`, it chooses files at once.

        Args:
            fn: True for the items to keep.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(5)).filter(lambda x: x % 2))
        [1, 3]
        """
        stage = functions.Filter(self._chain, check_callable("filter()", fn))
        if isinstance(files := self._chain, ShardList):
            return self._choose_files(files, [shard for shard in files.items if fn(shard)], stage)
        return self._then(stage)

    def flat_map(self, fn: Callable[[Any], Iterable[Any]]) -> Self:
        """Many items from each, as a stream. After `list_shards`, this is your own reader.

        Args:
            fn: From an item to any iterable.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        return self._then(
            functions.FlatMap(whole_files(self._chain), check_callable("flat_map()", fn))
        )

    def apply(self, fn: Callable[[Iterator[Any]], Iterable[Any]]) -> Self:
        """Any function of the whole stream, as a stage.

        Args:
            fn: From an iterator to an iterable. It may keep state, so resuming replays the pass.

        >>> import itertools, shardpipes as sp
        >>> list(sp.from_iterable(range(4)).apply(itertools.accumulate))
        [0, 1, 3, 6]
        """
        return self._then(functions.Apply(whole_files(self._chain), check_callable("apply()", fn)))

    def prefetch(self, n: int) -> Self:
        """Compute items ahead on a thread.

        Args:
            n: How many, at most.

        >>> import shardpipes as sp
        >>> list(sp.from_iterable(range(3)).prefetch(2))
        [0, 1, 2]
        """
        return self._then(transfer.Prefetch(self._chain, check_int("n", n)))

    def to_device(self, device: str | torch.device) -> Self:
        """Copy tensors to a device while the model computes. With workers, use `loader`.

        Args:
            device: Such as "cuda" or "cuda:1".

        >>> import shardpipes as sp
        >>> sp.from_iterable(range(4)).batch(2).to_device("meta").peek().device
        device(type='meta')
        """
        return self._then(transfer.ToDevice(self._chain, str(as_device(device))))

    def with_seed(self, seed: int) -> Self:
        """Seed every random stage, before or after this, that has no seed of its own.

        Args:
            seed: Any integer. Without this stage it is 0.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(100)).shuffle(100)
        >>> list(pipe.with_seed(1)) == list(pipe.with_seed(1)) != list(pipe.with_seed(2))
        True
        """
        return self._then(functions.WithSeed(self._chain, check_int("seed", seed, None)))

    def allow_changes(self) -> Self:
        """Let a restore continue after files were added or removed, or samples dropped.

        The rest of the pass then has the unseen samples that remain, and those of the new files.
        This may stand anywhere in the chain, and may be added after the checkpoint was saved.

        >>> import shardpipes as sp
        >>> data = sp.from_iterable(range(6))
        >>> pipe = data.select([0, 2, 3, 5]).allow_changes()
        >>> pipe.restore(data.checkpoint(0, 3))
        >>> list(pipe)
        [3, 5]
        """
        return self._then(functions.AllowChanges(self._chain))

    def loader(
        self,
        num_workers: int | Literal["auto"] = 0,
        *,
        device: str | torch.device | None = None,
        then: BatchOperation | Sequence[BatchOperation] | None = None,
        **kwargs: Any,
    ) -> Loader:
        """A DataLoader that yields this pipe's items as they are, from persistent workers.

        Without workers, a thread makes the next items of an indexed chain while your step runs.
        The loader's `state_dict` and `load_state_dict` save and restore its position, which its
        `epoch` and `step` show.

        Args:
            num_workers: How many worker processes to use. More than one needs `split_by_worker`.
                "auto" chooses threads or workers from the chain and this rank's cores, and needs
                no such split. The items are the same.
            device: Where to copy the tensors of the next item while the model computes.
            then: Batch operations of `shardpipes.augment`, or functions of `(batch, rng)` that
                return the batch. They run in the main process, after the copy to `device`. `rng`
                is a numpy generator that depends only on the seed, epoch, step and rank.
            **kwargs: Further arguments of the DataLoader. With `batch_size`, each worker batches
                its own share. With `in_order=False`, an epoch cannot be resumed in its middle.

        >>> import shardpipes as sp
        >>> loader = sp.from_iterable(range(5)).batch(2).loader(device="cpu")
        >>> len(loader), [batch.tolist() for batch in loader]
        (3, [[0, 1], [2, 3], [4]])
        >>> images = sp.from_iterable(torch.full((2, 3, 8, 8), 255, dtype=torch.uint8))
        >>> then = [sp.augment.Normalize(mean=0.5, std=0.25), lambda batch, rng: batch.mean()]
        >>> list(images.batch(2).loader(then=then))
        [tensor(2.)]
        """
        return make_loader(self, num_workers, device, then, kwargs)

    def damaged_files(self) -> list[str]:
        """The files that `list_shards(on_error="skip")` left out when the chain was built.

        Damage that only shows when a sample is read counts in `bad_samples`.

        >>> import os, shardpipes as sp
        >>> for part in range(2):
        ...     _ = sp.write_paged([{"x": part}], "parts", append=part > 0)
        >>> os.truncate(sp.list_shards("parts").peek().path, 10)
        >>> pipe = sp.list_shards("parts", on_error="skip").read_paged()
        >>> list(pipe), len(pipe.damaged_files())
        ([{'x': 1}], 1)
        """
        return damaged_files(self._chain)

    def show(self, count: int = 8, *, size: int = 192) -> Shown:
        """The first samples of the coming epoch, as a picture or else as a table.

        Images are drawn with their labels, masks, boxes and keypoints. A notebook displays the
        result. Elsewhere, print it or call its `save(path)`. This counts as no iteration.

        Args:
            count: How many samples, up to 256. Batches are taken apart.
            size: The longer side of each picture, in pixels.

        >>> import shardpipes as sp
        >>> sp.from_iterable([{"text": "a cat", "label": 0}]).batch(4).show()
        #  text   label
        0  a cat  0
        """
        count, size = check_int("count", count, most=256), check_int("size", size, 32, most=1024)
        return show(self._chain, self._coming(), count, size)

    def profile(self, items: int = 50) -> Profile:
        """Time each stage in this process, and name the slowest. This counts as no iteration.

        Args:
            items: How many of the coming epoch's items to time.

        >>> import time, shardpipes as sp
        >>> sp.from_iterable([0.1]).map(time.sleep).profile().bottleneck
        'map(sleep)'
        """
        ctx = self._coming()
        return profile(self._chain, ctx, ctx.epoch, check_int("items", items))

    def check(self, *, world_size: int = 1, num_workers: int = 0) -> Check:
        """Plan the coming epoch for every rank, and report what it would hold and get wrong.

        Nothing is read, unless the chain runs your own code: then a forked process tries that on
        two items.

        Args:
            world_size: The number of ranks.
            num_workers: The DataLoader workers of each rank.

        >>> import shardpipes as sp
        >>> sp.from_iterable(range(10)).split_by_rank().batch(2).check(world_size=3).steps
        [2, 2, 2]
        """
        world, workers = (
            check_int("world_size", world_size),
            check_int("num_workers", num_workers, 0),
        )
        ctx = self._coming()
        return check(self._chain, ctx, ctx.epoch, world, workers)

    def trace(
        self, epoch: int, step: int, *, rank: int | None = None, world_size: int | None = None
    ) -> list[Location]:
        """Where each sample or packed document of a step is stored. Nothing is read.

        Each entry has a `path`, an `index` in its dataset, a `row` in its file, and the name of
        its `source` in a `mix`. After a restore, steps are those of the restored run.

        Args:
            epoch: From 0.
            step: From 0, within the epoch.
            rank: With `world_size`, the rank whose step it is. By default, this one.
            world_size: The number of ranks.

        >>> import shardpipes as sp
        >>> pipe = sp.from_iterable(range(8)).split_by_rank().batch(2)
        >>> [sample.index for sample in pipe.trace(0, 1, rank=1, world_size=2)]
        [6, 7]
        """
        start = Start(check_int("epoch", epoch, 0), check_int("step", step, 0), None)
        ctx = replace(self._context(), epoch=epoch, rank=_checked_place(rank, world_size))
        return trace(self._chain, ctx, start._replace(restored=self._counter.upcoming().restored))

    def _choose_files(self, files: ShardList, chosen: Any, stage: Node) -> Self:
        if files.by_field is not None or not chosen:
            problem = "cannot keep aligned files aligned" if chosen else "leaves no file"
            raise UsageError(f"{stage.call()} {problem} after {self!r}; change it or the source")
        return self._then(replace(files, items=chosen), stage.call())


def _checked_place(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise UsageError("pass both rank and world_size, or none of them")
    rank, world_size = check_int("rank", rank, 0), check_int("world_size", world_size)
    if rank >= world_size:
        raise UsageError(f"rank must be below world_size={world_size}, not {rank}")
    return rank, world_size
