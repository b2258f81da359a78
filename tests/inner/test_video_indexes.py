"""The indexes of videos that a process keeps, which change nothing but its time and memory."""

import pytest

import shardpipes as sp
from shardpipes.codecs.video import track
from shardpipes.recipes import lerobot

pytest.importorskip("av")
from support import robots
from support.robots import LENGTHS, WRIST
from support.videos import encode, plain


def test_the_cache_of_indexes_is_bounded_and_sees_a_new_file(tmp_path, monkeypatch):
    monkeypatch.setattr(track, "_CACHE_BYTES", 20_000)
    for number in range(20):
        (path := tmp_path / f"{number % 10}.mp4").write_bytes(
            data := encode(count=2 + number // 10)
        )
        assert sp.Clip(3, mask=True)(path)["mask"].sum() == len(plain(data)[0])
    assert len(track.track_of._new) + len(track.track_of._old) <= 10


def test_videos_are_not_indexed_for_each_frame_when_their_indexes_do_not_fit(tmp_path, monkeypatch):
    v3, indexed = robots.make(tmp_path, "v3.0"), []
    monkeypatch.setattr(track, "track_of", lambda *a: indexed.append(a) or track.Track(*a))
    assert len(list(lerobot.train(v3, 1, features=[WRIST]))) == 25
    assert len(indexed) == len(LENGTHS)
