"""What each stage yields, and what it refuses."""

import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import pytest
from support.chains import epoch_of, flat, on_workers, run
from support.internals import set_limits

import shardpipes as sp

numbers = sp.from_iterable(range(10))
stream = numbers.filter(lambda _: True)


def test_importing_and_building_start_no_thread_and_no_cuda():
    script = """
import threading, torch, shardpipes as sp
sp.from_iterable(range(9)).split_by_rank().map(abs, threads=2).prefetch(2).to_device("cuda")
assert threading.active_count() == 1 and not torch.cuda.is_initialized()
unfinished = iter(sp.from_iterable(range(9999)).batch(2).prefetch(2))
next(unfinished)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_repr_prints_the_chain(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 2)))
    pipe = sp.list_shards(tmp_path).shuffle_shards().read_npy("x").shuffle(5, seed=1)
    assert repr(sp.mix([pipe.batch(2, drop_last=True), numbers.map(abs)], until="all")) == (
        f"mix([list_shards('{tmp_path}/a.npy').shuffle_shards().read_npy(field='x')"
        ".shuffle(5, seed=1).batch(2, drop_last=True), from_iterable(range).map(abs)], until='all')"
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: numbers.batch(0), "at least 1"),
        (lambda: numbers.shuffle(1.5), "whole number"),
        (lambda: numbers.map(3), "takes a function"),
        (lambda: numbers.split_by_rank(remainder="fill"), "'pad', 'drop', 'keep'"),
        (lambda: numbers.split_by_rank(rank=1), "both rank and world_size"),
        (lambda: numbers.split_by_rank(rank=2, world_size=2), "below world_size"),
        (lambda: numbers.split_by_worker().split_by_rank(), "must come before"),
        (lambda: numbers.split_by_rank().split_by_rank(), "already split"),
        (lambda: sp.mix([numbers.split_by_worker(), numbers]), "Split every input"),
        (lambda: sp.mix([numbers.split_by_rank()] * 2).split_by_rank(), "already split"),
        (lambda: sp.mix([stream, numbers]), "pass weights="),
        (lambda: sp.mix([numbers], [0]), "not all zero"),
        (lambda: sp.concat(numbers), "list of pipes"),
        (lambda: sp.concat([numbers.repeat(), numbers]), "only the last"),
        (lambda: stream.shuffle_shards(), "use shuffle"),
        (lambda: numbers.batch(2).decode(), "before batch"),
        (lambda: numbers.decode(sp.Resize(3)), "dict of decoders"),
        (lambda: numbers.read_paged(), "start with list_shards"),
        (lambda: sp.list_shards(__file__).shuffle(5).read_tar(), "use shuffle_shards"),
        (lambda: numbers.loader(2), "split_by_worker"),
        (lambda: numbers.to_device("cpu").loader(1), r"loader\(device="),
        (lambda: numbers.to_device("gpu"), "like 'cuda'"),
        (lambda: sp.from_iterable(x for x in "ab"), "used up"),
        (lambda: sp.from_iterable({"a", "b"}), "pass a list"),
        (lambda: sp.Window(2, edge="wrap"), "'drop', 'repeat'"),
    ],
)
def test_mistakes_raise_at_once_and_name_the_fix(build, message):
    with pytest.raises(sp.PipeError, match=message):
        build()


def test_lengths_are_true_or_refused():
    for pipe in (stream, numbers.repeat(), stream.split_by_worker().limit_epoch(8).batch(3)):
        with pytest.raises(TypeError, match="limit_epoch"):
            len(pipe)
    limited = stream.limit_epoch(13)
    for pipe in (limited.map(abs), limited.batch(3), limited.repeat(2), numbers.batch(3).unbatch()):
        assert len(pipe) == len(run(pipe))


@pytest.mark.parametrize("empty", [numbers.take(0), numbers.filter(lambda _: False)])
def test_an_empty_input_is_an_error_not_a_hang(empty):
    for pipe in (empty.limit_epoch(3), empty.repeat(), sp.mix([numbers, empty], [1, 1])):
        with pytest.raises(sp.DataError, match="is empty"):
            run(pipe)


def test_ranks_come_from_the_environment_as_late_as_possible(monkeypatch):
    pipe = numbers.split_by_rank()
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(sp.PipeError, match="RANK"):
        run(pipe)
    monkeypatch.setenv("RANK", "2")
    assert run(pipe) == [7, 8, 9, 7]


def test_own_readers_get_whole_files_and_none_twice(tmp_path):
    for number in range(5):
        (tmp_path / f"{number}.txt").write_text(f"{number}a {number}b")

    def words(shard):
        with shard.open() as file:
            return file.read().decode().split()

    def build(rank):
        shards = sp.list_shards(tmp_path).shuffle_shards().split_by_rank(rank=rank, world_size=2)
        return shards.split_by_worker().flat_map(words)

    seen = on_workers(build(0), 2) + on_workers(build(1), 2)
    assert sorted(seen) == [f"{number}{part}" for number in range(5) for part in "ab"]
    with pytest.raises(sp.PipeError, match="after the reader"):
        on_workers(build(0), 3)


def test_filter_and_take_choose_files(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.full(2, number))
    shards = sp.list_shards(tmp_path).filter(lambda shard: not shard.path.endswith("1.npy"))
    assert flat(shards.take(2).read_npy().batch(9), "data") == [0, 0, 2, 2]


def test_no_two_stages_inputs_or_seeds_share_randomness():
    def draw(item, rng):
        return [*item, rng.random()]

    pipe = sp.from_iterable([[]] * 4).random_map(draw).random_map(draw)
    pipes = [pipe, pipe.with_seed(1), sp.mix([pipe, pipe]), pipe.filter(len).repeat(2).with_seed(2)]
    draws = [x for pipe in pipes for epoch in (0, 1) for x in flat(epoch_of(pipe, epoch))]
    assert len(set(draws)) == len(draws) == 96
    own = numbers.shuffle(10, seed=4)
    assert run(own.with_seed(1)) == run(own.with_seed(2)) != run(numbers.shuffle(10))


def test_an_items_randomness_does_not_depend_on_its_rank():
    def build(rank, world):
        pipe = numbers.split_by_rank(rank=rank, world_size=world).shuffle(9)
        return pipe.random_map(lambda x, rng: (x, rng.random()))

    assert sorted(run(build(0, 1))) == sorted(run(build(0, 2)) + run(build(1, 2)))


def test_threaded_map_keeps_order_and_names_the_failing_item():
    threads = set()

    def slow(x):
        threads.add(threading.get_ident())
        time.sleep((10 - x) / 1000)
        return 1 // (7 - x)

    seen = []
    with pytest.raises(ZeroDivisionError) as error:
        seen.extend(numbers.map(slow, threads=3))
    assert seen == [0] * 6 + [1] and len(threads) > 1
    assert error.value.__notes__ == ["in map(slow, threads=3), on item 7"]


@pytest.mark.parametrize("stage", ["map", "filter", "flat_map"])
@pytest.mark.parametrize("source", [numbers, stream])
def test_a_stray_stop_iteration_does_not_end_the_epoch_silently(stage, source):
    with pytest.raises(RuntimeError):
        run(getattr(source, stage)(lambda _: next(iter([]))).prefetch(1))


@pytest.mark.parametrize("unindexed", [False, True])
def test_mix_meets_its_weights(unindexed):
    a, b = sp.from_iterable(range(3000)), sp.from_iterable(range(-200, 0)).shuffle(200)
    if unindexed:
        a = a.filter(lambda _: True)
    first = run(sp.mix([a, b], [3, 1]))
    assert sorted(x for x in first if x < 0) == list(range(-200, 0))
    assert [x for x in first if x >= 0] == list(range(len(first) - 200))
    assert 520 < len(first) - 200 < 680
    whole = Counter(run(sp.mix([a, b], [3, 1], until="all")))
    assert {whole[x] for x in range(3000)} == {1}
    assert {whole[x] for x in range(-200, 0)} <= {4, 5, 6}


def test_mix_by_length_is_every_item_once():
    pipe = sp.mix([sp.from_iterable(range(start, stop)) for start, stop in [(0, 7), (7, 2500)]])
    assert len(pipe) == 2500
    first, second = run(pipe), run(pipe)
    assert sorted(first) == sorted(second) == list(range(2500)) and first != second


def test_zipped_readers_with_one_seed_stay_aligned(tmp_path):
    pipes = []
    for name, width in (("narrow", 1), ("wide", 100_000)):
        sp.write_paged({name: np.zeros((1000, width), np.uint8)}, tmp_path / name)
        shards = sp.list_shards(tmp_path / name).shuffle_shards(seed=3)
        pipes.append(shards.read_paged([], index_field=name).shuffle(50, seed=4))
    (batch,) = sp.zip(pipes).batch(1000)
    assert batch["narrow"].tolist() == batch["wide"].tolist() != list(range(1000))


def test_every_pass_of_a_stream_has_its_own_randomness():
    for cycled in (stream.repeat(3), stream.limit_epoch(30)):
        assert len(set(cycled.random_map(lambda _, rng: rng.random()))) == 30


def test_late_epochs_of_an_endless_chain_hold_the_right_items():
    pipe = sp.from_iterable(range(1_000_003)).take(2).repeat().take(4)
    assert epoch_of(pipe, 1000) == [0, 1, 0, 1]


@pytest.mark.parametrize("stage", ["filter", "flat_map"])
def test_an_endless_chain_that_keeps_nothing_is_an_error_not_a_hang(stage, monkeypatch):
    set_limits(monkeypatch, most_dropped=100)
    with pytest.raises(sp.DataError, match="filtered away"):
        run(getattr(numbers.repeat(), stage)(lambda _: []).limit_epoch(1))


def test_a_stage_that_assigns_to_a_field_leaves_the_source_alone():
    pipe = sp.from_iterable([{"x": 1}]).map(lambda item: item.update(x=item["x"] + 1) or item)
    assert run(pipe) == run(pipe) == [{"x": 2}]


def test_joined_lists_of_files_are_one_list(tmp_path):
    for name in "abc":
        np.save(tmp_path / name, np.full(1, ord(name)))
    files = sp.concat([sp.list_shards(tmp_path / "c.npy"), sp.list_shards(tmp_path / "[ab].npy")])
    assert flat(files.read_npy().batch(3), "data") == list(b"cab")
    shares = [files.split_by_rank(rank=rank, world_size=2) for rank in range(2)]
    assert [len(run(share.flat_map(lambda shard: [0]))) for share in shares] == [2, 1]


@pytest.mark.parametrize("source", [numbers, stream])
def test_zip_merges_and_refuses_what_does_not_line_up(source):
    x, y = source.map(lambda n: {"x": n}), numbers.map(lambda n: {"y": n})
    assert run(sp.zip([x, y])) == [{"x": n, "y": n} for n in range(10)]
    assert run(sp.zip([source, numbers.take(2).repeat()])) == [[n, n % 2] for n in range(10)]
    assert all(a == b for a, b in sp.zip([numbers.shuffle(10, seed=1)] * 2))
    with pytest.raises(sp.PipeError, match="Make them equal"):
        run(sp.zip([x, y.take(9)]))
    with pytest.raises(sp.PipeError, match="field 'x'"):
        run(sp.zip([x, x]))


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        (sp.Window(3, stride=3), [[0, 1, 2], [3, 4, 5]]),
        (sp.Window(2, dilation=2, within="episode"), [[0, 2], [1, 3], [5, 7]]),
        (
            sp.Window(3, stride=3, within=[4, 5], edge="repeat"),
            [[0, 1, 2], [3] * 3, [4] * 3, [5, 6, 7]],
        ),
        (sp.Window(9), []),
    ],
)
def test_windows(window, expected, tmp_path):
    episodes = [0, 0, 0, 0, 2, 1, 1, 1]
    sp.write_paged([{"x": n, "s": str(n), "episode": e} for n, e in enumerate(episodes)], tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged(["x", "s"], index_field="at", window=window)
    samples = [{"x": x, "s": list(map(str, x)), "at": x} for x in expected]
    assert run(pipe) == run(pipe.batch(2).unbatch()) == samples


def test_windows_cross_files(tmp_path):
    for number, part in enumerate(np.split(np.arange(3000, dtype=">u2"), [2501, 2502])):
        part.tofile(tmp_path / f"{number}.bin")
    pipe = sp.list_shards(tmp_path).read_npy(dtype=">u2", window=sp.Window(5, stride=4))
    expected = [list(range(start, start + 5)) for start in range(0, 2996, 4)]
    assert flat(pipe.batch(8), "data") == [sample["data"] for sample in run(pipe)] == expected
