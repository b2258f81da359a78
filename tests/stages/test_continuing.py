"""No sample is out of reach: an epoch that leaves some is followed by one that goes on."""

import json
from itertools import count, islice

import pytest
from support.chains import assert_resumes_everywhere, epoch_of, flat, run
from torch.utils.data import DataLoader

import shardpipes as sp

pytestmark = pytest.mark.filterwarnings("error")

LARGE, SMALL = sp.from_iterable(range(100)), sp.from_iterable(range(100, 110))
CHAINS = {
    "mix": lambda: sp.mix([LARGE, SMALL], [1, 1]),
    "mix of streams": lambda: sp.mix([LARGE.filter(str), SMALL.filter(str)], [1, 1]),
    "mix with a length": lambda: sp.mix([LARGE.filter(str), SMALL], [1, 1], length=20),
    "repeated mix": lambda: sp.mix([LARGE.filter(str), SMALL], [1, 1]).repeat(2),
    "limited mix": lambda: sp.mix([LARGE.filter(str), SMALL], [1, 1]).repeat().limit_epoch(25),
    "limit_epoch": lambda: sp.concat([LARGE, SMALL]).filter(str).shuffle(7).limit_epoch(9),
    "zip": lambda: sp.zip([SMALL, sp.concat([LARGE, SMALL]).repeat()]).map(lambda pair: pair[1]),
}


@pytest.mark.parametrize("name", CHAINS)
def test_epochs_reach_every_sample_and_depend_on_their_number_alone(name):
    pipe = CHAINS[name]()
    epochs = [run(pipe) for _ in range(20)]
    assert set(flat(epochs)) == set(range(110))
    assert epoch_of(CHAINS[name](), 13) == epochs[13]
    assert_resumes_everywhere(CHAINS[name], epoch=2)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_go_on_too(persistent):
    pipe = LARGE.split_by_worker().filter(str).limit_epoch(30)
    loader = DataLoader(pipe, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert flat(run(loader) for _ in range(4)) == [*range(100), *range(20)]


def test_going_on_reads_nothing_twice_also_after_a_restore():
    calls = []

    def build():
        return LARGE.filter(lambda n: not calls.append(n)).limit_epoch(10)

    first, second = build(), build()
    for _ in range(5):
        list(islice(first, 10))
    second.restore(json.loads(json.dumps(first.checkpoint(5, 0))))
    assert run(second) == list(range(50, 60)) and calls == list(range(60))


def test_an_iterable_stays_open_between_epochs():
    class Endless:
        opened = 0

        def __iter__(self):
            Endless.opened += 1
            return count()

    pipe = sp.from_iterable(Endless()).shuffle(4).batch(2).limit_epoch(3)
    assert sorted(flat(flat(pipe) for _ in range(4))) == list(range(24))
    assert Endless.opened == 1
