"""Padded windows, held against plain models of diffusion-policy's and LeRobot's conventions."""

from itertools import pairwise

import numpy as np
import pytest
from support.chains import flat, run

import shardpipes as sp
from shardpipes.testing import check_laws

ENDS = [1, 8, 11, 30, 32]
EPISODES = [list(range(start, stop)) for start, stop in pairwise([0, *ENDS])]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    rows = [
        {"frame": n, "action": np.full(2, n), "note": str(n), "episode": number}
        for number, episode in enumerate(EPISODES)
        for n in episode
    ]
    sp.write_paged(rows, folder, shard_bytes=500)
    return sp.list_shards(folder)


def both_ways(pipe):
    """The samples, which must be the same when whole batches are read."""
    samples, batches = run(pipe), run(pipe.batch(5))
    for name in samples[0]:
        assert flat(batches, name) == [sample[name] for sample in samples]
    return samples


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 3)])
@pytest.mark.parametrize(("size", "before", "after"), [(4, 1, 2), (4, 3, 0), (5, 0, 4), (16, 1, 7)])
def test_pads_slide_a_window_over_a_padded_episode(shards, size, before, after, stride, dilation):
    size = size if dilation == 1 else min(size, 5)
    expected, span = [], (size - 1) * dilation + 1
    for episode in EPISODES:
        frames = episode[:1] * before + episode + episode[-1:] * after
        real = [False] * before + [True] * len(episode) + [False] * after
        for start in range(0, len(frames) - span + 1, stride):
            part = slice(start, start + span, dilation)
            expected.append({"frame": frames[part], "real": real[part]})
    pads = {"pad_before": before, "pad_after": after, "stride": stride, "dilation": dilation}
    window = sp.Window(size, within=ENDS, mask="real", **pads)
    assert both_ways(shards.read_paged(["frame"], window=window)) == expected


def test_offsets_give_every_frame_its_neighbours_and_their_masks(shards):
    offsets = {"note": [-1, 0], "action": range(4), "frame": np.array([5, -2])}
    window = sp.Window(1, within="episode", mask="real", offsets=offsets)
    samples = both_ways(shards.read_paged(index_field="at", window=window))
    assert [sample["at"] for sample in samples] == [[n] for n in range(32)]
    for episode in EPISODES:
        for n in episode:
            for name, value in [("note", str), ("action", lambda n: [n, n]), ("frame", int)]:
                due = [n + offset for offset in offsets[name]]
                near = [max(episode[0], min(episode[-1], at)) for at in due]
                assert samples[n][name] == list(map(value, near))
                assert samples[n][f"{name}_real"] == [at in episode for at in due]


def test_offsets_count_from_the_start_of_a_padded_run(shards):
    window = sp.Window(3, within=ENDS, pad_before=1, offsets={"note": [0, 1], "frame": [1, 2]})
    first, second = run(shards.read_paged(window=window))[:2]
    assert (first["note"], first["frame"], second["note"]) == (["1", "1"], [1, 2], ["1", "2"])


def test_padded_windows_keep_the_laws_and_their_order(shards):
    def clips(**options):
        window = sp.Window(3, within="episode", mask="real", **{"pad_before": 2, **options})
        return shards.shuffle_shards().read_paged(window=window).shuffle(8)

    assert flat(clips().take(3).batch(3), "frame") == [[15, 16, 17], [1, 1, 2], [19, 20, 21]]
    check_laws(clips(offsets={"action": [-1, 4]}), num_workers=0)
    report = clips().split_by_rank().batch(4).check(world_size=2)
    assert (report.steps, report.samples, report.dropped) == ([4, 4], 32, 0)
    for other in (clips(pad_before=1, pad_after=1), clips(offsets={"action": [0, 1, 3]})):
        with pytest.raises(sp.UsageError, match="other data"):
            other.restore(clips().checkpoint(0, 1))


def test_a_huge_file_of_episodes_opens_at_once(tmp_path):
    count = 100_000_000
    frames = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (count, 6000))
    frames[-1] = 7  # the rest of the 600 GB takes no room
    window = sp.Window(4, within=np.arange(0, count, 200), pad_after=3, mask="real")
    pipe = sp.list_shards(tmp_path / "x.npy").read_npy(window=window).batch(2)
    pipe.resume(0, count // 2 - 1)
    (batch,) = pipe
    (tmp_path / "x.npy").unlink()
    assert batch["data"][:, :, 0].tolist() == [[0, 7, 7, 7], [7, 7, 7, 7]]
    assert batch["real"].sum(1).tolist() == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_before": 4}, "at most 3"),
        ({"pad_after": -1}, "at least 0"),
        ({"pad_after": 1, "edge": "repeat"}, "only one"),
        ({"mask": True}, "name of a field"),
        ({"mask": "frame"}, "another name"),
        ({"offsets": [0, 1]}, "as in"),
        ({"offsets": {"frame": []}}, "not empty"),
        ({"offsets": {"frame": [-0.1, 0]}}, "in samples"),
        ({"offsets": {"image": [0]}}, "choose from"),
    ],
)
def test_wrong_windows_raise_when_built(shards, options, message):
    with pytest.raises(sp.UsageError, match=message):
        shards.read_paged(window=sp.Window(4, **options))


@pytest.mark.parametrize("before", [0, 3])
def test_few_padded_windows_among_many_that_cross_no_edge(tmp_path, before):
    frames, starts = np.arange(3000), np.array([0, 2, 700, 1500, 1503, 2990])
    sp.write_paged({"x": np.stack([frames, -frames], 1), "n": frames}, tmp_path, shard_bytes=20_000)
    window = sp.Window(8, within=starts, pad_before=before, pad_after=5, mask="real")
    pipe = sp.list_shards(tmp_path).read_paged(window=window).shuffle(3000)
    expected = [
        np.arange(first, first + 8).clip(start, stop - 1).tolist()
        for start, stop in pairwise([*starts, 3000])
        for first in range(start - before, stop - 2)
    ]
    pipe.set_epoch(0)
    samples, batches = list(pipe), list(pipe.batch(50))
    assert sorted(sample["n"].tolist() for sample in samples) == sorted(expected)
    assert all(np.array_equal(sample["x"][:, 1], -sample["n"]) for sample in samples)
    for name in ("x", "n", "real"):
        joined = np.concatenate([batch[name] for batch in batches])
        assert np.array_equal(joined, [sample[name] for sample in samples])
