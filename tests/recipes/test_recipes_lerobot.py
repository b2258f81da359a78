"""The lerobot recipe, on small datasets in both layouts. `nox -s lerobot` asks LeRobot itself."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import robots
from support.cli import main
from support.hub import TOKEN, Hub
from support.recipes import assert_same, joined
from support.robots import FRONT, LENGTHS, SIZES, STILL, TASKS, WRIST, edit_json, edit_table
from support.servers import file_server

import shardpipes as sp
from shardpipes import augment as A
from shardpipes.recipes import lerobot
from shardpipes.testing import check_laws

STARTS = np.cumsum([0, *LENGTHS])
EPISODE = np.repeat(range(len(LENGTHS)), LENGTHS)
OFFSETS = {"action": [-1, 0, 1, 4], "gear": [0], FRONT: [-2, 0], WRIST: [3, -1, 0], STILL: [0, 1]}
DELTAS = {name: [n / robots.FPS for n in offsets] for name, offsets in OFFSETS.items()}
EPISODES_OF_V3 = "meta/episodes/chunk-000/file-000.parquet"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {name: robots.make(tmp_path_factory.mktemp(name), name) for name in ("v2.1", "v3.0")}


@pytest.fixture(params=["v2.1", "v3.0"])
def root(request, datasets, tmp_path):
    return shutil.copytree(datasets[request.param], tmp_path / "robot")


@pytest.fixture
def v3(datasets, tmp_path):
    return shutil.copytree(datasets["v3.0"], tmp_path / "robot")


def everything(source, **options):
    return joined(lerobot.val(source, 4, **options))


def videos_of(root, camera):
    return sorted(path for path in root.rglob("*.mp4") if camera in path.parts)


def test_a_frame_has_the_values_of_its_row_its_task_and_its_cameras(root):
    batch, index = everything(root), np.arange(STARTS[-1])
    assert batch["index"].tolist() == index.tolist()
    assert batch["action"].tolist() == [[n, n + 0.25, -n] for n in index]
    assert batch["state"].tolist() == [[[n, 0.5], [0, -n]] for n in index]
    assert (batch["state"].dtype, batch["gear"].dtype) == (torch.float32, torch.int64)
    assert batch["task"] == [TASKS[n % 3] for n in EPISODE]
    for camera, size in SIZES.items():
        assert batch[camera].shape == (25, 3, *size) and batch[camera].dtype == torch.uint8
        assert robots.indexes_in(batch[camera]).tolist() == index.tolist()


@pytest.mark.parametrize("episodes", [None, [4, 1, 3], range(2), np.array([3])], ids=str)
def test_windows_repeat_the_ends_of_their_episode_and_say_so(root, episodes):
    batch = everything(root, delta_timestamps=DELTAS, episodes=episodes)
    index = np.flatnonzero(np.isin(EPISODE, range(5) if episodes is None else episodes))[:, None]
    first, last = STARTS[EPISODE[index]], STARTS[EPISODE[index] + 1] - 1
    found = {name: robots.indexes_in(batch[name]) for name in SIZES}
    found |= {"action": batch["action"][..., 0], "gear": batch["gear"] + torch.tensor(first)}
    for name, offsets in OFFSETS.items():
        due = index + offsets
        assert found[name].tolist() == due.clip(first, last).tolist()
        assert batch[f"{name}_is_pad"].tolist() == ((due < first) | (due > last)).tolist()
    assert batch["state"].shape == (len(index), 2, 2) and "state_is_pad" not in batch


def test_a_window_of_one_frame_has_an_axis_of_time_unless_it_is_a_video(v3):
    frame = lerobot.frames(v3, delta_timestamps={FRONT: [0.1], STILL: [0.1]}).peek()
    assert frame[FRONT].shape == (3, 48, 64) and frame[STILL].shape == (1, 3, 12, 16)
    assert robots.indexes_in(frame[FRONT]) == 1 and frame[f"{FRONT}_is_pad"].tolist() == [False]


@pytest.mark.parametrize("image", [None, sp.RandomResizedCrop(8)], ids=repr)
def test_the_laws_hold(datasets, image):
    options = {"delta_timestamps": DELTAS, "episodes": [0, 3, 4], "image": image}
    pipe = lerobot.frames(datasets["v3.0" if image else "v2.1"], **options)
    check_laws(pipe.shuffle_shards().shuffle(8))


def test_a_decoder_draws_once_for_a_window_and_anew_for_each_sample(root):
    crop = sp.RandomResizedCrop(8, flip=True).then(A.ColorJitter(0.5))
    batch = everything(root, image=crop, delta_timestamps={name: [0, 0] for name in SIZES})
    for camera in SIZES:
        assert batch[camera].shape == (25, 2, 3, 8, 8)
        assert batch[camera][:, 0].equal(batch[camera][:, 1])
        assert len(batch[camera][:, 0, 0, -1].unique(dim=0)) > 15


def test_cameras_may_have_their_own_decoders(v3):
    whole = everything(v3, delta_timestamps=DELTAS)
    scaled = sp.CenterCrop(16).then(lambda image: image / 255)
    batch = everything(v3, delta_timestamps=DELTAS, image={WRIST: scaled})
    assert batch[FRONT].equal(whole[FRONT]) and batch[WRIST].dtype == torch.float32
    assert (batch[WRIST] * 255 - whole[WRIST][..., 8:24, 8:24]).abs().max() <= 2


def test_only_the_files_of_chosen_episodes_and_features_are_needed(root):
    for path in [*videos_of(root, WRIST), videos_of(root, FRONT)[0], min(root.glob("data/*/*"))]:
        path.unlink()
    batch = everything(root, episodes=[3, 4], features=[FRONT])
    assert robots.indexes_in(batch[FRONT]).tolist() == list(range(15, 25))
    always = {"timestamp", "index", "frame_index", "episode_index", "task_index", "task", "valid"}
    assert batch.keys() == {FRONT, *always}


def test_frames_can_be_chosen_without_a_look_at_the_videos(v3):
    videos_of(v3, FRONT)[1].unlink()
    pipe = lerobot.frames(v3).where(lambda rows: rows["task"] == "Öffne", fields=["task"])
    assert [frame["index"] for frame in pipe] == list(range(7, 15))


def test_a_checkpoint_refuses_other_episodes_and_windows(v3):
    state = lerobot.train(v3, 2, episodes=[0, 1, 3]).checkpoint(0, 1)
    lerobot.train(shutil.move(v3, v3.parent / "moved"), 2, episodes=[0, 1, 3]).restore(state)
    for options in [{"episodes": [0, 4]}, {"episodes": [0, 1, 3], "delta_timestamps": DELTAS}]:
        with pytest.raises(sp.PipeError, match="checkpoint"):
            lerobot.train(v3.parent / "moved", 2, **options).restore(state)


def test_a_web_server_and_the_hub_give_the_same_values(root, monkeypatch):
    local = everything(root, delta_timestamps=DELTAS)
    with file_server(root.parent) as server:
        assert_same(everything(f"{server.url}/robot/?key=1", delta_timestamps=DELTAS), local)
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        hub.push("lab/robot", root)
        options = {"endpoint": hub.url, "token": TOKEN}
        info = list(
            sp.list_shards("hf://datasets/lab/robot/meta/info.json", storage_options=options)
        )
        assert_same(everything(info, delta_timestamps=DELTAS), local)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        pipe = lerobot.val("hf://datasets/lab/robot", 4, delta_timestamps=DELTAS)
        assert_same(joined(pipe.loader(2)), local)


def test_a_remote_video_is_fetched_only_where_its_frames_lie(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    monkeypatch.setattr(robots, "picture", lambda camera, index: noise + index)
    monkeypatch.setitem(SIZES, FRONT, (128, 128))
    root = robots.make(tmp_path / "robot", "v3.0", [120, 4, 120], [FRONT])
    with file_server(tmp_path) as server:
        assert_same(everything(f"{server.url}/robot", episodes=[1]), everything(root, episodes=[1]))
        assert server.fetched(".mp4") < videos_of(root, FRONT)[0].stat().st_size / 4


def test_a_server_that_fails_is_no_bad_sample(v3):
    with file_server(v3.parent) as server:
        server.fault = lambda method, path: 400 if path.endswith(".mp4") else None
        with pytest.raises(sp.PipeError, match=r"\.mp4.*400") as error:
            everything(f"{server.url}/robot", on_error="replace")
        assert "samples are bad" not in str(error.value)


def test_preview_draws_the_cameras(v3, tmp_path, capsys):
    arguments = [str(v3), "--recipe", "lerobot", "-n", "2", "-o", str(tmp_path / "a.png")]
    assert main(["preview", *arguments]) == 0 and "Drew 6 images" in capsys.readouterr().out


FAULTS = {
    "is missing": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "empty": lambda path: path.write_bytes(b""),
    "no frame within 0.0001 s": lambda path: robots.write_video(path, FRONT, range(15), fps=23),
    "too short": lambda path: robots.write_video(path, FRONT, range(2)),
    "not (48, 64, 3)": lambda path: robots.write_video(path, WRIST, range(15)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_video_is_named_and_follows_on_error(root, fault):
    FAULTS[fault](path := videos_of(root, FRONT)[0])
    with pytest.raises(sp.DataError, match=f"episode 0, frame .*{FRONT}.*{path.name}") as error:
        everything(root)
    assert fault in str(error.value) or fault in ("cut short", "empty", "too short")
    batch = everything(root, on_error="replace")
    assert len(batch["valid"]) == 25 and not batch["valid"][2:5].any() and batch["valid"][15:].all()
    assert robots.indexes_in(batch[FRONT]).equal(batch["index"])
    kept = joined(lerobot.train(root, 1, on_error="skip"))["index"]
    assert sorted(kept.tolist()) == batch["index"][batch["valid"]].tolist()


def test_max_errors_limits_the_bad_frames(v3):
    videos_of(v3, FRONT)[0].write_bytes(b"")
    with pytest.raises(sp.DataError, match=r"2 of \d+ samples are bad.* max_errors="):
        everything(v3, on_error="replace", max_errors=1)
    assert len(everything(v3, on_error="replace", max_errors=25)["valid"]) == 25


def test_a_wider_tolerance_takes_the_nearest_frame(v3):
    edit_table(v3 / EPISODES_OF_V3, f"videos/{FRONT}/from_timestamp", lambda v: [0.07, v[1] - 0.03])
    batch = everything(v3, episodes=[0, 1], tolerance_s=0.04)
    assert robots.indexes_in(batch[FRONT]).tolist() == [1, 2, 3, 4, 5, 5, 6]


def features_with(root, **more):
    return json.loads((root / "meta/info.json").read_text())["features"] | more


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v2.0"}, "version 'v2.0'.* Convert"),
        ({"codebase_version": "v4.0"}, "version 'v4.0'"),
        ({"storage_format": "lance"}, "stored as 'lance'"),
        ({"total_episodes": 6}, "counts 6 episodes .* has 5 of 25"),
        ({"total_episodes": 0}, "has no episodes"),
        ({"total_frames": 10**30}, "has 5 of 25"),
        ({"fps": 0}, "info.json cannot be read: fps"),
        ({"features": []}, "info.json cannot be read"),
        ({"data_path": "../{video_key}.parquet"}, "not a path inside"),
        ({"data_path": "{number}.parquet"}, "info.json has no 'number'"),
        ({"data_path": "a.parquet"}, "a.parquet is missing"),
        ({"video_path": None}, "video_path"),
    ],
)
def test_a_wrong_info_file_is_refused(root, changes, message):
    edit_json(root / "meta/info.json", **changes)
    with pytest.raises(sp.DataError, match=message):
        lerobot.train(root, 2)


def test_each_missing_or_cut_table_and_list_is_named(root):
    for path in [*root.glob("meta/**/*.*"), *root.glob("data/*/*")]:
        whole = path.read_bytes()
        path.write_bytes(whole[:-5])
        with pytest.raises(sp.DataError, match=f"{path} cannot be read"):
            lerobot.frames(root)
        path.unlink()
        with pytest.raises(sp.PipeError, match=f"{path.name}|inconsistent: .*episodes"):
            lerobot.frames(root)
        path.write_bytes(whole)


def test_features_that_are_not_stored_or_not_read_are_refused_until_left_out(root):
    more = {"dtype": "float32", "shape": [1]}
    depth = {"dtype": "video", "shape": [8, 8, 1], "info": {"is_depth_map": True}}
    for feature, message in [(more, "not stored.*'more'"), (depth, "'more' .* is a depth map")]:
        edit_json(root / "meta/info.json", features=features_with(root, more=feature))
        with pytest.raises(sp.PipeError, match=message):
            lerobot.frames(root)
        assert len(lerobot.frames(root, features=["action"])) == 25


def test_tables_that_disagree_with_the_metadata_are_refused(root):
    path = min(root.glob("data/*/*"))
    whole = pq.read_table(path)
    for name, change, message in [
        ("episode_index", lambda v: [*v[:4], 1, *v[5:]], "frame 4 of episode 0, .* of episode 1"),
        ("task_index", lambda v: [-1, *v[1:]], "task_index -1"),
        ("action", lambda v: [v[0][:2], *v[1:]], r"'action'.*shape \(3,\)"),
        ("action", lambda v: [v[0][:2], [*v[1], 0], *v[2:]], r"'action'.*shape \(3,\)"),
    ]:
        edit_table(path, name, change)
        with pytest.raises(sp.DataError, match=message):
            everything(root)
        pq.write_table(whole, path)
    pq.write_table(whole.slice(1), path)
    with pytest.raises(sp.DataError, match=f"{path.name} has {len(whole) - 1} frames"):
        lerobot.frames(root)


@pytest.mark.parametrize("episodes", [None, [3], [4], [1, 2]])
@pytest.mark.parametrize("lengths", [LENGTHS, (3,) * 5])
def test_episodes_that_are_listed_under_the_file_before_are_found(tmp_path, lengths, episodes):
    root = robots.make(tmp_path, "v3.0", lengths, cameras=())
    expected = everything(root, episodes=episodes)
    for path in root.glob("meta/episodes/*/*"):
        numbers = pq.read_table(path)["episode_index"].to_pylist()
        edit_table(path, "data/chunk_index", lambda v: [0] * len(v))
        edit_table(path, "data/file_index", lambda _, ns=numbers: [int(n > 2) for n in ns])
    assert_same(everything(root, episodes=episodes), expected)


def test_episodes_that_share_frames_of_a_video_are_refused(v3):
    edit_table(v3 / EPISODES_OF_V3, f"videos/{FRONT}/from_timestamp", lambda v: [0, 0])
    with pytest.raises(sp.DataError, match=f"episodes 0 and 1 the same frames of videos/{FRONT}"):
        lerobot.frames(v3)
    assert len(lerobot.frames(v3, episodes=[2, 3])) == 12


def test_late_timestamps_may_be_off_by_the_rounding_of_float32(tmp_path):
    root = robots.make(tmp_path, "v2.1", [3], cameras=[FRONT])
    robots.write_video(videos_of(root, FRONT)[0], FRONT, range(3), fps="3/10000")
    edit_table(next(root.glob("data/*/*")), "timestamp", lambda v: [0, 10000 / 3, 20000 / 3])
    assert robots.indexes_in(everything(root)[FRONT]).tolist() == [0, 1, 2]


def test_episodes_that_overlap_are_refused(v3):
    edit_table(v3 / EPISODES_OF_V3, "dataset_from_index", lambda v: [0, 4])
    with pytest.raises(sp.DataError, match="episode 0 does not end where"):
        lerobot.frames(v3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": [5]}, "names 5, .* has 0 to 4"),
        ({"episodes": [1, 1]}, "names 1 twice"),
        ({"episodes": []}, "is empty"),
        ({"episodes": 3}, "must be a list"),
        ({"features": ["actions"]}, "no feature 'actions'; choose from .*'action'"),
        ({"delta_timestamps": {"action": [0.05]}}, r"0\.05 s, .* multiples of 1 / 10"),
        ({"delta_timestamps": {"action": []}}, "not empty"),
        ({"delta_timestamps": {"action": [float("nan")]}}, "list of seconds"),
        ({"delta_timestamps": [0.1]}, "list of seconds"),
        ({"delta_timestamps": {"action": [0]}, "features": [FRONT]}, "names 'action'; choose"),
        ({"tolerance_s": -1}, "tolerance_s must"),
        ({"image": {"front": sp.Resize(8)}}, f"'front'; choose from .*{FRONT}"),
        ({"image": lambda image: image}, r"image decoder.*then\("),
    ],
)
def test_wrong_arguments_name_the_fix(datasets, options, message):
    with pytest.raises(sp.UsageError, match=message):
        lerobot.train(datasets["v3.0"], 2, **options)


def test_a_folder_that_is_no_dataset_says_what_one_is(tmp_path):
    with pytest.raises(sp.UsageError, match=r"meta/info\.json.*hf://datasets/"):
        lerobot.train(tmp_path / "lerobot/pusht", 2)
