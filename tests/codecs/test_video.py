"""Clips hold the frames of a plain decode, and cost only what they need."""

import gc
import importlib
import io
import json
import logging
import os
import pickle
import sys
import tarfile
import warnings

import numpy as np
import psutil
import pytest
import soundfile
import torch
from support.chains import run
from support.internals import set_limits
from support.servers import file_server
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes import augment as A
from shardpipes.recipes import lerobot

av = pytest.importorskip("av")
from support import robots  # noqa: E402
from support.videos import KINDS, UNEVEN, as_array, encode, film, plain, turned, video, x264  # noqa: E402


def frames_at(folder, data, times, tolerance, start=None):
    """Ask for frames by their times, as a LeRobot episode does. With `start`, it is only a part."""
    folder.mkdir()
    camera = robots.FRONT
    robots.make(folder, "v2.1" if start is None else "v3.0", [len(times)], [camera])
    next(folder.rglob("*.mp4")).write_bytes(data)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"][camera]["shape"] = plain(data)[0].shape[1:]
    robots.edit_json(folder / "meta/info.json", **info)
    robots.edit_table(next(folder.glob("data/*/*")), "timestamp", lambda _: times)
    if start is not None:
        episodes = next(folder.glob("meta/episodes/*/*"))
        robots.edit_table(episodes, f"videos/{camera}/from_timestamp", lambda _: [start])
    offsets = {camera: [n / robots.FPS for n in range(len(times))]}
    pipe = lerobot.val(folder, 1, delta_timestamps=offsets, tolerance_s=tolerance)
    return as_array(pipe.peek()[camera][0])


@pytest.mark.parametrize("kind", KINDS)
def test_every_clip_has_the_frames_of_a_plain_decode(kind, tmp_path):
    (path := tmp_path / "video").write_bytes(video(kind))
    frames, times = plain(video(kind))
    whole = sp.Clip(len(frames) + 1, start=0, mask=True)(path)
    assert whole["mask"].tolist() == [True] * len(frames) + [False]
    assert np.array_equal(as_array(whole["frames"])[:-1], frames)
    for start in range(len(frames)):
        step = (1, 2, 17)[start % 3]
        expected = frames[start::step][:3]
        assert np.array_equal(
            as_array(sp.Clip(len(expected), step=step, start=start)(path)), expected
        )
    if b"AVI " not in video(kind)[:12]:  # which stores no times
        found = frames_at(tmp_path / "robot", video(kind), times[[7, 2, 7, -1]], 1e-6)
        assert np.array_equal(found, frames[[7, 2, 7, -1]])


def test_a_time_without_a_frame_is_an_error(tmp_path):
    found = frames_at(tmp_path / "wide", video(), [0.04, 0.085], 0.01)
    assert np.array_equal(found, plain(video())[0][1:3])
    with pytest.raises(sp.DataError, match=r"no frame within 0.001 s of 0.08500 s.*0.08000"):
        frames_at(tmp_path / "narrow", video(), [0.04, 0.085], 0.001)


def numbers_of(clip, data):
    frames = plain(data)[0]
    return [(frames == frame).all(axis=(1, 2, 3)).argmax().item() for frame in as_array(clip)]


def test_random_starts_cover_all_that_fit_and_the_center_is_in_the_middle():
    clips = [numbers_of(sp.Clip(4, step=12)(video(), key), video()) for key in range(30)]
    assert {tuple(clip) for clip in clips} == {tuple(range(n, n + 37, 12)) for n in range(4)}
    assert numbers_of(sp.Clip(2, step=3, start="center")(video()), video()) == [18, 21]
    with pytest.raises(sp.DataError, match="40 frames, so it ends before start=40"):
        sp.Clip(1, start=40)(video())


def test_a_rate_takes_the_nearest_frames():
    assert numbers_of(sp.Clip(4, rate=12.5, start=3)(video()), video()) == [3, 5, 7, 9]
    data = video("variable rate")
    nearest = [abs(UNEVEN - UNEVEN[2] - 101.37 * n).argmin() for n in range(20)]
    assert numbers_of(sp.Clip(20, rate=1000 / 101.37, start=2)(data), data) == nearest
    clips = [sp.Clip(4, rate=25 / 12, mask=True)(video(), key) for key in range(30)]
    assert {numbers_of(clip["frames"], video())[-1] for clip in clips} == {36, 37, 38, 39}
    assert all(clip["mask"].all() for clip in clips)
    assert sp.Clip(3, rate=1, mask=True)(video())["mask"].tolist() == [True, True, False]


@pytest.mark.parametrize("image", [None, sp.Resize((16, 24))])
@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_short_video_is_padded_and_masked(image, on_error):
    videos = sp.from_iterable([{"video": video()}, {"video": encode(count=5)}])
    clip = sp.Clip(4, step=2, start=0, image=image, mask=True)
    batch = videos.decode({"video": clip}, on_error=on_error).batch(2).peek()["video"]
    assert batch["mask"].tolist() == [[True] * 4, [True, True, True, False]]
    assert batch["frames"].shape[:3] == (2, 4, 3) and batch["frames"].dtype == torch.uint8
    assert batch["frames"][1, 3].equal(sp.Clip(1, start=4, image=image)(encode(count=5))[0])
    assert sp.Clip(6)(encode(count=5))[5].equal(sp.Clip(1, start=4)(encode(count=5))[0])


IMAGES = [
    sp.RandomResizedCrop(24, flip=True),
    sp.RandomResizedCrop(100, scale=(0.05, 0.2), flip=True),
    sp.RandomResizedCrop(40, interpolation="bicubic"),
    sp.CenterCrop((20, 60), resize=30),
    sp.CenterCrop(90, resize=96),
    sp.ScaleJitter(50, flip=True, fill=9),
    sp.ResizeAndPad(500),
    sp.Resize(11),
]


@pytest.mark.parametrize(
    "kind", ["BT.709", "full range", "10 bits", "odd 4:4:4", "VP9, odd and full", "RGB"]
)
def test_resized_planes_are_close_to_resized_frames(kind):
    frames = plain(video(kind))[0][5:7]
    for key, image in enumerate(IMAGES * 2):
        clip = sp.Clip(2, start=5, image=image)(video(kind), key)
        errors = (clip.float() - image(frames, key)).abs()
        assert errors.mean() < 3, image
    for image in (sp.CenterCrop(31), sp.Resize(9, mode="L"), sp.Resize(9, interpolation="nearest")):
        assert sp.Clip(2, start=5, image=image)(video(kind)).equal(image(frames))


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1, (1, 2))),
        ((0, -1, 1, 0), lambda x: np.rot90(x, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda x: x[:, ::-1, ::-1]),
        ((-1, 0, 0, 1), lambda x: x[:, :, ::-1]),
        ((0, 1, 1, 0), lambda x: x.swapaxes(1, 2)),
    ],
)
@pytest.mark.parametrize("kind", ["b-frames", "fragments"])
def test_frames_are_turned_upright(kind, matrix, upright):
    data, frames = turned(video(kind), *matrix), upright(plain(video(kind))[0][:2]).copy()
    assert np.array_equal(as_array(sp.Clip(2, start=0)(data)), frames)
    crop = sp.RandomResizedCrop(32, flip=True)
    assert (sp.Clip(2, start=0, image=crop)(data, 3).float() - crop(frames, 3)).abs().mean() < 3
    assert psnr(plain(sp.Video()(data))[0][:2], frames) > 32


def test_augmentations_are_drawn_once_for_all_frames():
    crop, operations = sp.RandomResizedCrop(24), (A.RandAugment(), A.RandomErasing(p=1))
    for key in range(4):
        for then in (operations, (*operations, lambda x: x / 255 + torch.rand(()))):
            cropped = sp.Clip(3, image=crop)(video(), key)
            clip = sp.Clip(3, image=crop.then(*then))(video(), key)
            assert clip.equal(sp.FullImage().then(*then)(cropped, key))


@pytest.fixture(scope="module")
def long_video():
    noise = np.random.default_rng(0).integers(0, 256, (400, 96, 96, 3), np.uint8)
    return sp.Video(rate=25, crf=1, keyframes=8)(noise)


@pytest.mark.parametrize("kind", ["paged", "tar", "parquet", "files"])
def test_little_of_a_remote_video_is_fetched(tmp_path, long_video, kind):
    (root := tmp_path / "www").mkdir()
    name = {"paged": "paged/", "files": "a.mp4"}.get(kind, f"a.{kind}")
    if kind == "paged":
        sp.write_paged([{"mp4": long_video}] * 2, root / name)
    elif kind == "tar":
        with tarfile.open(root / name, "w") as tar:
            (info := tarfile.TarInfo("a.mp4")).size = len(long_video)
            tar.addfile(info, io.BytesIO(long_video))
        sp.index_tar(root / name)
    elif kind == "parquet":
        import datasets

        features = datasets.Features(mp4=datasets.Video(decode=False))
        rows = {"mp4": [{"bytes": long_video, "path": None}] * 2}
        datasets.Dataset.from_dict(rows).cast(features).to_parquet(root / name)
    else:
        (root / name).write_bytes(long_video)
    with file_server(root) as server:
        shards = sp.list_shards(f"{server.url}/{name}", cache_dir=tmp_path / "cache")
        videos = shards.map(lambda s: {"mp4": s}) if kind == "files" else shards.read(kind)
        clips = list(videos.decode({"mp4": sp.Clip(4, start=203)}).batch(1))
        assert server.fetched() < len(clips) * len(long_video) / 8
    assert np.array_equal(as_array(clips[-1]["mp4"][0]), plain(long_video)[0][203:207])


def damaged(data):
    start = data.index(b"mdat") + 900
    return data[:start] + bytes(range(256)) * 4 + data[start + 1024 :]


def holed(data):
    middle = len(data) // 2
    return data[:middle] + bytes(2000) + data[middle + 2000 :]


BAD = {
    "empty": (lambda: b"", "not an MP4"),
    "text": (lambda: "video.mp4", "not str"),
    "cut mp4": (lambda: video()[:-900], "cut short"),
    "cut fragments": (lambda: video("fragments")[:-900], "cut short"),
    "cut webm": (lambda: video("VP8")[:-900], "cut short"),
    "cut avi": (lambda: video("MJPEG")[:-900], "cut short"),
    "damaged": (lambda: damaged(video()), "damaged"),
    "hole in webm": (lambda: holed(video("VP8")), "damaged"),
    "hole in avi": (lambda: holed(video("MJPEG")), "damaged"),
    "transport stream": (lambda: x264("", container="mpegts"), r"Video\(\)"),
    "other codec": (lambda: encode("png", "mov", 2, pix_fmt="rgb24"), r"png.*Video\(\)"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_video_is_a_data_error_that_follows_on_error(kind):
    make, message = BAD[kind]
    videos = sp.from_iterable([{"video": video()}, {"video": make()}])
    clips = {"video": sp.Clip(40, image=sp.Resize((8, 8)))}
    with pytest.raises(sp.DataError, match=f"item 1, field 'video': .*{message}"):
        list(videos.decode(clips))
    assert len(list(videos.decode(clips, on_error="skip"))) == 1
    batch = videos.decode(clips, on_error="replace").batch(2).peek()["video"]
    assert batch[0].equal(batch[1])


@pytest.mark.parametrize("kind", ["fragments", "VP8", "MJPEG"])
def test_metadata_that_is_not_utf8_does_no_harm(kind):
    odd = video(kind).replace(b"Lavf", b"Lav\xff")
    assert odd != video(kind) and sp.Clip(40)(odd).equal(sp.Clip(40)(video(kind)))
    assert sp.Video()(odd) == sp.Video()(video(kind))


def test_a_codec_tag_that_is_not_text_gives_the_frames_or_a_data_error():
    whole = video("MPEG-4, mp4")
    try:
        clip = sp.Clip(40)(whole.replace(b"mp4v", b"mp4\xff"))
    except sp.DataError as error:  # PyAV 15 cannot give such a tag
        assert "damaged" in str(error)
    else:
        assert clip.equal(sp.Clip(40)(whole))


@pytest.mark.skipif(av.__version__ < "17", reason="its FFmpeg takes them for BT.601")
@pytest.mark.parametrize("image", [None, sp.Resize(8)])
@pytest.mark.parametrize("colorspace", [8, 14])
def test_colours_that_ffmpeg_cannot_convert_are_a_data_error(colorspace, image):
    with pytest.raises(sp.DataError, match=f"colour space {colorspace} "):
        sp.Clip(1, image=image)(encode(count=1, colorspace=colorspace))


def test_a_part_of_an_index_never_starts_at_a_false_keyframe(tmp_path):
    with pytest.raises(sp.DataError, match="no true keyframe"):
        frames_at(tmp_path / "robot", video("intra refresh, b-frames"), [0.1, 0.1], 0.01, start=1.1)


@pytest.mark.parametrize("decode", [sp.Clip(1), sp.Video()])
def test_a_playlist_opens_nothing(tmp_path, monkeypatch, decode):
    (tmp_path / "a.mp4").write_bytes(video())
    monkeypatch.chdir(tmp_path)
    with file_server(tmp_path) as server:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{server.url}/a.mp4\n#EXT-X-ENDLIST\n"
        for text in (hls, "ffconcat version 1.0\nfile a.mp4\n"):
            with pytest.raises(sp.DataError, match="not an MP4"):
                decode(text.encode())
        assert server.log == []


@pytest.mark.parametrize("kind", ["b-frames", "VP8"])
def test_the_limits(monkeypatch, kind):
    assert sp.Clip(1, max_pixels=48 * 64)(video(kind)).shape == (1, 3, 48, 64)
    for decode in (sp.Clip(1, max_pixels=3000), sp.Video(max_pixels=3000)):
        with pytest.raises(sp.DataError, match=r"64 x 48 pixels.*max_pixels"):
            decode(video(kind))
    set_limits(monkeypatch, video_frames=39)
    for decode in (sp.Clip(1), sp.Video()):
        with pytest.raises(sp.DataError, match="more than 39 frames"):
            decode(video(kind))


@pytest.mark.parametrize(
    "arguments",
    [
        {"step": 0},
        {"rate": 0},
        {"rate": 5, "step": 2},
        {"start": "end"},
        {"start": -1},
        {"image": abs},
    ],
)
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(sp.UsageError, match=next(iter(arguments))):
        sp.Clip(4, **arguments)


@pytest.fixture
def clips(tmp_path):
    kinds = ["b-frames", "AV1", "VP8", "HEVC"] * 2
    sp.write_paged([{"video": video(kind)} for kind in kinds], tmp_path / "data")
    videos = sp.list_shards(tmp_path / "data").split_by_worker().read_paged().shuffle(8)
    return videos.decode({"video": sp.Clip(3, image=sp.RandomResizedCrop(16))}).batch(2)


def test_workers_forked_after_peek_give_the_same_clips(clips):
    clips.set_epoch(0)
    clips.peek()
    loader = DataLoader(clips, None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert run(loader) == run(clips) == run(pickle.loads(pickle.dumps(clips)))


def test_a_clip_is_decoded_on_the_calling_thread():
    videos, counts = (
        [*map(video, ["b-frames", "AV1", "VP8", "HEVC"]), encode(count=2, size=(720, 1280))],
        [],
    )

    def count(frame, event, argument):
        if event == "return":  # from any function, so also while the codec is open
            counts.append(len(os.listdir("/proc/self/task")))

    importlib.import_module("cv2")  # whose BLAS starts threads
    sp.Resize(8)(np.zeros((9, 9, 3), np.uint8))
    before, profiler = len(os.listdir("/proc/self/task")), sys.getprofile()
    sys.setprofile(count)
    try:
        for data in videos:
            for image in (None, sp.Resize(16), sp.Resize(800)):
                sp.Clip(2, image=image)(data)
    finally:
        sys.setprofile(profiler)
    assert max(counts) <= before


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_memory_is_flat_over_100_000_clips(tmp_path):
    kinds = [*["b-frames"] * 6, "AV1", "VP8", "HEVC"]
    videos = [*map(video, kinds), damaged(video())]
    sp.write_paged([{"video": data} for data in videos * 100], tmp_path / "data")
    clip = sp.Clip(2, image=sp.RandomResizedCrop(16))
    samples, sizes = sp.list_shards(tmp_path / "data").read_paged(), []
    pipe = samples.decode({"video": clip}, on_error="replace", max_errors=1000).batch(50)
    with warnings.catch_warnings(action="ignore"):
        logging.getLogger("shardpipes").disabled = True
        try:
            for _ in range(100):
                assert sum(len(batch["video"]) for batch in pipe) == 1000
                sizes.append(psutil.Process().memory_info().rss)
        finally:
            logging.getLogger("shardpipes").disabled = False
    assert max(sizes[50:]) - max(sizes[:10]) < 8 << 20


def psnr(a, b):
    return 10 * np.log10(255**2 / np.mean((a.astype(np.float32) - b) ** 2))


@pytest.mark.parametrize("kind", KINDS)
def test_video_keeps_every_frame_and_its_time(kind):
    frames, times = plain(video(kind))
    stored = sp.Video(crf=12)(video(kind))
    again, times_again = plain(stored)
    assert again.shape == frames.shape and psnr(again, frames) > (
        30 if kind == "interlaced" else 35
    )
    assert np.allclose(
        times_again, np.arange(40) / 25 if b"AVI " in video(kind)[:12] else times, atol=1e-3
    )
    assert np.array_equal(as_array(sp.Clip(3, step=2, start=6)(stored)), again[6:12:2])


@pytest.mark.parametrize(
    ("codec", "container", "mux"),
    [
        ("libx264", "flv", {}),
        ("mpeg2video", "mpeg", {}),
        ("libx264", "mpegts", {"mpegts_m2ts_mode": "1"}),
    ],
)
def test_video_takes_containers_that_a_clip_does_not(codec, container, mux):
    data = encode(codec, container, mux=mux)
    assert psnr(plain(sp.Video(crf=12)(data))[0], plain(data)[0]) > 35


def test_video_gives_the_same_bytes_in_any_process(tmp_path):
    samples = [{"video": x264("", size=(144, 256))}, {"video": x264("", container="mpegts")}] * 2
    sp.write_paged(samples, tmp_path / "data", encode={"video": sp.Video()}, workers=2)
    stored = [sample["video"] for sample in sp.list_shards(tmp_path / "data").read_paged()]
    assert stored == [sp.Video()(sample["video"]) for sample in samples]


def test_video_shrinks_places_keyframes_and_keeps_the_sound():
    def packets(data, kind):
        with av.open(io.BytesIO(data)) as file:
            streams = [stream for stream in file.streams if stream.type == kind]
            return [(bytes(p), p.is_keyframe) for s in streams for p in file.demux(s) if p.size]

    data = video("mov with sound")
    stored = sp.Video(24, keyframes=8)(data)
    assert psnr(plain(stored)[0], as_array(sp.Resize(24)(plain(data)[0]))) > 28
    assert [n for n, (_, key) in enumerate(packets(stored, "video")) if key] == [0, 8, 16, 24, 32]
    assert packets(stored, "audio") == packets(data, "audio") != []
    assert packets(sp.Video(audio=False)(data), "audio") == []


@pytest.mark.parametrize(
    ("container", "codec"), [("avi", "pcm_s16le"), ("mov", "pcm_s24be"), ("matroska", "pcm_u8")]
)
def test_video_stores_plain_sound_without_loss(container, codec):
    data = film(container, codec, seconds=1)
    stored = sp.Video()(data)
    assert len(plain(stored)[0]) == 25 and sp.Audio(mono=False)(data).shape == (2, 16_000)
    assert sp.Audio(mono=False)(stored).equal(sp.Audio(mono=False)(data))


@pytest.mark.parametrize("container", ["matroska", "webm"])  # Only the first has checksums.
def test_a_block_of_a_track_that_is_not_there_is_damage(container):
    data = encode("libvpx", container)
    with av.open(io.BytesIO(data)) as file:
        at = [packet.pos for packet in file.demux() if packet.size][10]
    assert data[at] == 0x81 and len(sp.Clip(40)(data)) == 40
    with pytest.raises(sp.DataError, match="damaged"):
        sp.Clip(4)(data[:at] + b"\x83" + data[at + 1 :])


def test_an_avi_that_was_written_to_a_pipe():
    data = bytearray(encode("mpeg4", "avi"))
    whole = sp.Clip(40)(bytes(data))
    del data[data.rindex(b"idx1") :]
    for at in (4, data.index(b"movi") - 4):
        data[at : at + 4] = b"\xff" * 4
    assert sp.Clip(40)(bytes(data)).equal(whole)


@pytest.mark.parametrize("decoder", [sp.Clip(2), sp.Audio()], ids=repr)
def test_a_struct_or_a_path_is_read_and_a_bad_one_is_named(decoder, tmp_path):
    data = video("mov with sound")
    assert decoder({"bytes": data, "path": "a.mp4"}, 1).equal(decoder(data, 1))
    (tmp_path / "cut.mp4").write_bytes(data[:-100])
    for value in [tmp_path / "cut.mp4", {"bytes": data[:-100], "path": "cut.mp4"}]:
        with pytest.raises(sp.DataError, match=r"field 'v': .*cut\.mp4: .*cut short"):
            sp.from_iterable([{"v": value}]).decode({"v": decoder}).batch(1).peek()


@pytest.mark.parametrize(
    "clip", [sp.Clip(5), sp.Clip(50), sp.Clip(3, rate=2, start="center")], ids=repr
)
def test_a_clip_and_its_sound_start_together(clip, tmp_path):
    data = film("matroska", "flac", seconds=4)
    soundfile.write(wav := io.BytesIO(), np.arange(32_000) / 40_000, 8000, format="WAV")
    sp.write_paged([{"v": data, "own": data, "wav": wav.getvalue()}] * 12, tmp_path)
    fields = {"own": sp.Audio(seconds=1), "v": clip, "wav": sp.Audio(8000, seconds=0.5)}
    stored = sp.list_shards(tmp_path).read_paged()
    for pipe in [stored, stored.map(dict)]:
        batch = pipe.decode(fields).batch(12).peek()
        starts = (batch["v"][:, 0].float().mean((1, 2, 3)) / 2).round() / 25
        assert len(starts.unique()) > 4 or clip.start == "center"
        for name in ["own", "wav"]:
            assert (5 * batch[name][:, 0, 0] - starts).abs().max() < 0.045
        assert batch["own"][:, 0, -1].min() > 0.19  # There is room for all of the sound.


def test_a_forked_worker_leaves_the_garbage_of_its_parent_alone():
    """FFmpeg's resampler has threads, for which a child that freed it would wait for ever."""
    sounds = sp.from_iterable([{"v": film("matroska", "flac", seconds=1)}]).decode(
        {"v": sp.Audio()}
    )
    options = {"multiprocessing_context": "fork", "worker_init_fn": lambda _: gc.collect()}
    gc.disable()
    try:
        expected = run(sounds)
        assert run(DataLoader(sounds, None, num_workers=1, timeout=20, **options)) == expected
    finally:
        gc.enable()


def test_video_refuses_sound_of_an_unknown_codec():
    data = video("mov with sound").replace(b"mp4a", b"zzzz").replace(b"esds", b"free")
    with pytest.raises(sp.DataError, match=r"codec of its sound.*audio=False"):
        sp.Video()(data)
    assert len(plain(sp.Video(audio=False)(data))[0]) == 40


def test_video_keeps_what_the_colours_mean():
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    with av.open(io.BytesIO(sp.Video()(x264("", pix_fmt="yuv420p10le", **tags)))) as file:
        assert {name: getattr(file.streams.video[0].codec_context, name) for name in tags} == tags


def test_video_takes_arrays_and_refuses_what_is_bad():
    frames = plain(video())[0]
    stored = sp.Video(rate=12.5, crf=12)(frames)
    assert psnr(plain(stored)[0], frames) > 35 and plain(stored)[1][-1] == 39 / 12.5
    assert sp.Video(rate=12.5, crf=12)(torch.from_numpy(frames).movedim(-1, 1)) == stored
    with pytest.raises(sp.UsageError, match="rate=30"):
        sp.Video()(frames)
    for kind in BAD.keys() - {"text", "transport stream", "other codec"}:
        with pytest.raises(sp.DataError, match=BAD[kind][1]):
            sp.Video()(BAD[kind][0]())
