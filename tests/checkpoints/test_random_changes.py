"""Random runs in which files, samples, inputs, weights and ranks change, audited token by token."""

import json
import os
import random
from collections import Counter
from functools import partial
from itertools import islice

import numpy as np
import pytest
from support.chains import run
from support.internals import set_limits
from support.tokens import write_megatron

import shardpipes as sp

SEEDS = range(10 * int(os.environ.get("FUZZ_SCALE", "1")))
NAMES, FILES, LONGEST = ("a", "b", "c"), 6, 32


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """For each corpus, the path of each file and the tokens of its documents. No token repeats."""
    folder, rng, found = tmp_path_factory.mktemp("corpora"), np.random.default_rng(0), {}
    for corpus, name in enumerate(NAMES):
        for number in range(FILES):
            lengths = rng.integers(6, LONGEST, rng.integers(16, 40))
            firsts = (corpus * 1000 + number * 100 + 1 + np.arange(len(lengths))) * LONGEST
            documents = [
                np.arange(a, a + n, dtype="i4") for a, n in zip(firsts, lengths, strict=True)
            ]
            write_megatron(
                path := folder / f"{name}{number}.bin", np.concatenate(documents), lengths
            )
            found.setdefault(name, []).append((path, documents))
    return found


class Corpus:
    """The files and documents that a corpus has in each job."""

    def __init__(self, files, rng, short_segments):
        self.files, self.rng = files, rng
        self.listed, self.unused, self.dropped = [0, 1, 2, 3], [4, 5], set()
        self.pack = rng.choice([None, "best_fit", "concat"])
        self.block, self.buffer = rng.choice([None, 3]), rng.choice([None, 10, 1000])
        # A lost file is refused if it shared rows with others, and their lengths are unknown.
        self.loses_files = not self.pack or (not short_segments and rng.random() < 0.7)
        self.loses_documents = not (self.loses_files and self.pack == "concat")
        self.first = self.tokens()

    def change(self):
        rng = self.rng
        if rng.random() < 0.4 and self.unused:
            self.listed.insert(rng.randint(0, len(self.listed)), self.unused.pop())
        if rng.random() < 0.4 and len(self.listed) > 2:
            if self.loses_files:
                self.listed.remove(rng.choice(self.listed))
            else:
                self.dropped |= {d[0] for d in self.files[rng.choice(self.listed)][1]}
        if rng.random() < 0.4 and self.loses_documents:
            self.dropped |= {document[0] for document in rng.sample(self.documents(), 5)}

    def documents(self):
        return [document for number in self.listed for document in self.files[number][1]]

    def tokens(self):
        return {token for d in self.documents() if d[0] not in self.dropped for token in d.tolist()}

    def pipe(self, split=None):
        pipe = sp.list_shards([self.files[n][0] for n in self.listed])
        pipe = pipe.shuffle_shards(block=self.block).read_tokens()
        if self.dropped:
            pipe = pipe.select([document[0] not in self.dropped for document in self.documents()])
        pipe = (pipe.pack(16, mode=self.pack) if self.pack else pipe).map(as_text)
        pipe = split(pipe) if split else pipe
        return pipe.shuffle(self.buffer) if self.buffer else pipe


def as_text(item):
    return {"tokens": json.dumps([token for token in item["input_ids"].tolist() if token])}


def job(build, world, state, steps):
    """Run some steps, or to the epoch's end, on each rank. Return the tokens and the state."""
    taken = []
    for rank in range(world):
        pipe = build(partial(sp.Pipe.split_by_rank, mask="ok", rank=rank, world_size=world))
        (loader := pipe.allow_changes().loader()).load_state_dict(state)
        taken.append(run(islice(items := iter(loader), steps)))
    state = json.loads(json.dumps(loader.state_dict()))
    if steps == len(taken[-1]):  # without a change, it goes on bit for bit
        pipe.restore(state)
        assert run(islice(pipe, 2)) == run(islice(items, 2))
    assert len(set(map(len, taken))) == 1
    pairs = [p for each in taken for b in each for p in zip(b["tokens"], b["ok"], strict=True)]
    return [token for text, is_valid in pairs if is_valid for token in json.loads(text)], state


@pytest.fixture
def rng(seed):
    return random.Random(seed)


@pytest.fixture
def corpora(seed, rng, files, monkeypatch):
    if short_segments := seed % 5 == 0:
        set_limits(monkeypatch, segment_rows=11, inventory_rows=11)
    return {name: Corpus(files[name], rng, short_segments) for name in NAMES}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_pass_has_each_remaining_token_once(seed, rng, corpora):
    kind, names = rng.choice(["alone", "mix", "split batches", "split inputs"]), ["a", "b"]
    buffer = rng.choice([None, 20])

    def build(size, split):
        if kind == "alone":
            return corpora["a"].pipe(split).batch(size)
        inputs = {n: corpora[n].pipe(split if kind == "split inputs" else None) for n in names}
        pipe = sp.mix(inputs, source_field="from")
        pipe = split(pipe) if kind == "mix" else pipe
        pipe = (pipe.shuffle(buffer) if buffer else pipe).batch(size)
        return split(pipe) if kind == "split batches" else pipe

    def remaining():
        return set().union(*(corpora[n].tokens() for n in (["a"] if kind == "alone" else names)))

    first = build(1, partial(sp.Pipe.split_by_rank, mask="ok"))
    seen, state = Counter(), first.checkpoint(seed % 2, 0)
    for steps in (rng.randint(0, 3), rng.randint(0, 2), rng.randint(1, 2), None):
        size = 3 if kind == "split batches" else rng.choice([1, 3])
        tokens, state = job(partial(build, size), rng.randint(1, 3), state, steps)
        assert set(tokens) <= remaining()
        seen.update(tokens)
        if steps is not None and rng.random() < 0.8:
            names = rng.choice([names, names, rng.sample(NAMES, rng.randint(1, 3))])
            for corpus in corpora.values():
                corpus.change()
    assert max(seen.values()) == 1 and seen.keys() >= remaining()
    assert sorted(job(partial(build, 3), 2, state, None)[0]) == sorted(remaining())


@pytest.mark.parametrize("seed", SEEDS)
def test_no_token_comes_twice_before_all_have_come_once(seed, rng, corpora):
    kind = rng.choice(["limited", "repeated", "length", "epochs", "endless inputs", "repeated mix"])
    weights, buffer = {"a": 2, "b": 1}, rng.choice([None, 8])

    def build(size, split):
        if kind == "limited":
            return split(corpora["a"].pipe().batch(4)).limit_epoch(30)
        if kind == "repeated":
            return split(corpora["a"].pipe().repeat()).batch(size)
        inputs = {name: corpora[name].pipe() for name in weights}
        if kind == "endless inputs":
            inputs = {name: pipe.repeat() for name, pipe in inputs.items()}
        pipe = sp.mix(inputs, weights, length=100_000 if kind == "length" else None)
        pipe = split(pipe.repeat() if kind == "repeated mix" else pipe)
        return (pipe.shuffle(buffer) if buffer and kind == "epochs" else pipe).batch(size)

    first = build(1, partial(sp.Pipe.split_by_rank, mask="ok"))
    seen, state, corpus = Counter(), first.checkpoint(0, 0), corpora["a"]
    for number in range(5):
        # Within an epoch, ranks take ranges of the mix, and so reach into several passes.
        is_whole = kind == "epochs" and (number == 4 or rng.random() < 0.4)
        steps = None if is_whole else rng.choice([0, 3, 20, 45])
        tokens, state = job(partial(build, rng.choice([1, 4])), rng.randint(1, 3), state, steps)
        seen.update(tokens)
        if kind != "epochs" or number == 4:
            counts = {seen[token] for token in corpus.first & corpus.tokens()}
            assert max(counts, default=0) - min(counts, default=0) <= 1
        if rng.random() < 0.8 and number < 3:
            weights = {name: rng.randint(1, 3) for name in sorted({"a", *rng.sample(NAMES, 2)})}
            for each in corpora.values():
                each.change()
