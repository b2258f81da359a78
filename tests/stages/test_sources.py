"""Users' own datasets, iterables and readers."""

import pytest
import torch
from support.chains import flat, run
from torch.utils.data import IterableDataset, Subset, get_worker_info

import shardpipes as sp


class SplitsItself(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 20, worker.num_workers) if worker else range(20))


def test_a_source_that_is_said_to_be_split_arrives_whole():
    source = sp.from_iterable(SplitsItself(), already_split="worker")
    assert sorted(source.loader(2)) == sorted(source.split_by_worker().loader(2)) == list(range(20))
    ranks = [source.split_by_rank(rank=rank, world_size=2).split_by_worker() for rank in range(2)]
    assert sorted(x for rank in ranks for x in rank.loader(2)) == list(range(20))
    joined = sp.concat([source, sp.from_iterable(range(20, 30))]).split_by_worker()
    assert sorted(joined.loader(2)) == list(range(30))
    assert len(set(source.random_map(lambda _, rng: rng.random()).loader(2))) == 20


def test_a_source_that_splits_by_rank_is_not_split_again():
    pipe = sp.from_iterable(SplitsItself(), already_split="both")
    assert run(pipe.split_by_rank(rank=1, world_size=2).split_by_worker()) == list(range(20))
    with pytest.raises(sp.UsageError, match="is for iterables"):
        sp.from_iterable([1], already_split="worker")


def test_a_source_that_splits_itself_unannounced_is_noticed():
    report = sp.from_iterable(SplitsItself()).split_by_worker().check(num_workers=2)
    assert "already_split='worker'" in str(report)
    same = sp.from_iterable({1: 2, 3: 4}.values()).split_by_worker()
    assert same.check(num_workers=2).problems == []


@pytest.mark.frameworks
def test_a_hugging_face_stream_is_recognised():
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.Dataset.from_dict({"i": range(100)}).to_iterable_dataset(num_shards=4)
    assert sorted(s["i"] for s in sp.from_iterable(rows).split_by_worker().loader(2)) == [
        *range(100)
    ]
    shares = [sp.from_iterable(split_dataset_by_node(rows, rank, 2)) for rank in range(2)]
    shares = [share.split_by_rank(rank=r, world_size=2) for r, share in enumerate(shares)]
    assert sorted(s["i"] for share in shares for s in share.loader(2)) == [*range(100)]


@pytest.mark.filterwarnings("error:a shuffled Hugging")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapped_stream_follows_our_epoch(workers):
    import datasets

    rows = datasets.Dataset.from_dict({"i": range(12)}).to_iterable_dataset(num_shards=4)
    sampler = torch.utils.data.DistributedSampler(range(12), num_replicas=1, rank=0)
    for source in [
        rows.shuffle(seed=0).map(dict),
        torch.utils.data.DataLoader([{"i": i} for i in range(12)], None, sampler=sampler),
        torch.utils.data.DataLoader([{"i": i} for i in range(12)], None, shuffle=True),
    ]:
        pipe = sp.from_iterable(source).split_by_worker()
        loader = pipe.loader(workers)
        first, second = ([row["i"] for row in loader] for _ in range(2))
        assert sorted(first) == sorted(second) == list(range(12)) and first != second
        pipe.set_epoch(0)
        assert [row["i"] for row in loader] == first


@pytest.mark.parametrize("join", [sp.concat, sp.mix])
def test_inputs_that_number_their_classes_differently_are_refused(join):
    def labelled(*classes):
        return sp.from_iterable(type("Pets", (list,), {"classes": classes})([{"label": 0}]))

    assert join([labelled("cat", "dog"), labelled("cat", "dog", "eel")]).classes is None
    with pytest.raises(sp.UsageError, match="classes of 'label' differently"):
        join([labelled("cat", "dog"), labelled("dog", "cat")])
    turned = labelled("dog", "cat").map(lambda label: 1 - label, field="label")
    assert {row["label"] for row in join([labelled("cat", "dog"), turned])} == {0, 1}


class Batched:
    def __init__(self, bad=None):
        self.calls, self.bad = [], bad

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": 1 // (index != self.bad) * index}

    def __getitems__(self, indexes):
        self.calls.append(indexes)
        return [self[index] for index in indexes]


def test_getitems_is_asked_once_for_each_batch():
    dataset = Batched()
    batches = run(sp.from_iterable(dataset).shuffle(10).map(dict).batch(4))
    assert dataset.calls == [batch["x"] for batch in batches] and len(batches) == 3


def test_getitems_does_not_bypass_the_getitem_of_a_subclass():
    class Doubled(Batched):
        def __getitem__(self, index):
            return 2 * index

    dataset = Doubled()
    assert run(sp.from_iterable(dataset)) == list(range(0, 20, 2)) and not dataset.calls
    assert flat(sp.from_iterable(Subset(Batched(), [3, 1])).batch(2), "x") == [3, 1]


def lines(shard):
    with shard.open() as file:
        yield from map(int, file)


class Breaks:
    def __iter__(self):
        return (1 // (2 - n) for n in range(5))


def test_errors_in_user_code_name_the_sample_and_its_file(tmp_path):
    (tmp_path / "a.txt").write_text("1\n0\nthree\n")
    numbers = sp.list_shards(tmp_path).flat_map(lines)
    for pipe, note in [
        (numbers, r"in flat_map\(lines\), on .*a\.txt, sample 2"),
        (numbers.filter(lambda n: 1 / n), r"in filter.*a\.txt, sample 1"),
        (numbers.apply(lambda ns: (1 / n for n in ns)), r"in apply.*a\.txt, sample 1"),
        (sp.from_iterable(Batched(bad=7)), "in Batched, on item 7"),
        (sp.from_iterable(Breaks()), "in Breaks, on item 2"),
    ]:
        with pytest.raises((ValueError, ZeroDivisionError), match=note):
            run(pipe)
