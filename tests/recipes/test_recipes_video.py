"""The video_clips recipe on video files."""

import pytest
import torch
from support.servers import file_server

import shardpipes as sp
from shardpipes.recipes import video_clips

pytest.importorskip("av")
from support.videos import encode, video

OPTIONS = {"size": 16, "frames": 4, "dilation": 2}


@pytest.fixture
def root(tmp_path):
    files = {"b/0.mp4": video(), "b/1.webm": video("VP8"), "a/0.mp4": encode(count=5)}
    for name, data in files.items():
        (path := tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return tmp_path / "videos"


def test_prepared_videos_give_labels_padding_and_the_middle_clip(root, tmp_path):
    (root / "a/notes.txt").touch()
    video_clips.prepare(root, tmp_path / "data")
    assert sp.open_dataset(tmp_path / "data").classes == ["a", "b"]
    for make in (video_clips.train, video_clips.val):
        assert make(tmp_path / "data", 1).classes == ["a", "b"]
    batch = video_clips.val(tmp_path / "data", 3, **OPTIONS).peek()
    assert batch["label"].tolist() == [0, 1, 1] and batch["valid"].all()
    assert batch["episode"].tolist() == [[0] * 4, [1] * 4, [2] * 4]
    assert batch["padding"].tolist() == [[False] * 3 + [True], [False] * 4, [False] * 4]
    middle = sp.Clip(4, step=2, start=16, image=sp.CenterCrop(16, resize=16))(video())
    assert batch["image"][1].equal(middle)


def test_training_takes_each_video_once_and_new_clips_in_each_epoch(root, tmp_path):
    video_clips.prepare(root / "b", tmp_path / "data", video=sp.Video(24))
    assert sp.Clip(1)(sp.open_dataset(tmp_path / "data")[1]["video"]).shape == (1, 3, 24, 32)
    pipe = video_clips.train(tmp_path / "data", 2, **OPTIONS)
    batches = [batch for _ in range(3) for batch in pipe]
    assert [sorted(batch["episode"][:, 0].tolist()) for batch in batches] == [[0, 1]] * 3
    assert len(torch.cat([batch["image"] for batch in batches]).unique(dim=0)) == 6
    assert "label" not in batches[0]


def test_files_are_read_where_they_lie(root, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    local = video_clips.train(root / "b", 1, **OPTIONS)
    with file_server(root) as server:
        remote = video_clips.train(
            [f"{server.url}/b/0.mp4", f"{server.url}/b/1.webm"], 1, **OPTIONS
        )
        pairs = list(zip(local, remote.loader(2), strict=True))
    assert len(pairs) == 2 and all(a["image"].equal(b["image"]) for a, b in pairs)
    remote.restore(remote.checkpoint(0, 1))


def test_what_is_unclear_is_refused(root, tmp_path):
    with pytest.raises(sp.UsageError, match=r"video=sp.Video\(256\)"):
        video_clips.prepare(root, tmp_path / "data", max_side=100)
    (root / "stray.mp4").write_bytes(video())
    with pytest.raises(sp.UsageError, match="both videos and folders"):
        video_clips.prepare(root, tmp_path / "data")


@pytest.mark.filterwarnings("error")
def test_ranks_share_the_files(root, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    seen = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        batch = video_clips.val(f"{root}/*/*", 2, **OPTIONS).peek()
        seen += batch["episode"][batch["valid"], 0].tolist()
    assert sorted(seen) == [0, 1, 2]


def test_prepare_names_a_video_that_it_cannot_encode(tmp_path):
    (tmp_path / "cut.mp4").write_bytes(encode(count=5)[:-99])
    with pytest.raises(sp.DataError, match=r"cut\.mp4: the video is cut short"):
        video_clips.prepare(tmp_path, tmp_path / "data", video=sp.Video())
