import io
import itertools
import logging
import multiprocessing
import pickle
import struct
import sys
import threading

import av
import numpy as np
import psutil
import pytest
import soundfile
import soxr
import torch
from support.sounds import FORMATS, by_ffmpeg, delayed, plain, sound, without_length, without_tag
from support.videos import encode

import shardpipes as sp
from shardpipes.extend import Source

ID3 = b"ID3\4\0\0\0\0\1\0" + bytes(128 + 30)


def same(found, expected, tolerance=0):
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_whole_file_is_what_soundfile_and_soxr_give(kind):
    data = sound(kind)
    same(sp.Audio(mono=False)(data), plain(data), 1e-6)
    same(sp.Audio()(data), plain(data).mean(0, keepdims=True), 1e-6)
    same(sp.Audio(22_050, mono=False)(data), soxr.resample(plain(data).T, 48_000, 22_050).T, 2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"subtype": "PCM_U8"},
        {"subtype": "PCM_32", "format": "WAVEX", "channels": 3},
        {"subtype": "PCM_16", "channels": 1},
        {"subtype": "PCM_16", "format": "AIFF"},
        {"subtype": "PCM_16", "format": "NIST"},
        {"subtype": "PCM_24", "format": "W64"},
        {"subtype": "ALAW", "format": "AU"},
        {"subtype": "ALAC_16", "format": "CAF"},
        {"subtype": "PCM_24", "format": "WAVEX", "channels": 6},
        {"subtype": "FLOAT", "format": "RF64"},
        {"subtype": "ULAW", "endian": "BIG"},
        {"subtype": "IMA_ADPCM"},
        {"subtype": "GSM610", "channels": 1},  # in which libsndfile cannot seek
    ],
    ids=lambda options: options["subtype"],
)
def test_other_files_that_soundfile_reads(options):
    data = sound("wav", 1.001, 8000, **options)
    expected = plain(data).mean(0, keepdims=True)
    same(sp.Audio()(data), expected, 1e-6)
    same(sp.Audio(seconds=0.25, start=0.5)(data), expected[:, 4000:6000], 1e-6)


SEGMENTS = [(kind, 48_000, 2, rate) for kind in FORMATS for rate in (None, 22_050)]
SEGMENTS += [
    (k, own, n, None) for k in FORMATS if "mp3" in k for own, n in [(8000, 1), (24_000, 2)]
]
SEGMENTS += [("cbr.mp3", 44_100, 1, None), ("flac", 44_100, 1, 16_000), ("wav", 8000, 1, 44_100)]
SEGMENTS += [("wav", 11_027, 1, 16_000)]


@pytest.mark.parametrize(("kind", "own_rate", "channels", "rate"), SEGMENTS)
def test_a_segment_is_that_slice_of_the_whole(kind, own_rate, channels, rate, capfd):
    data, per_second = sound(kind, 3.0, own_rate, channels), rate or own_rate
    whole, size = sp.Audio(rate, mono=False)(data).numpy(), round(0.1 * per_second)
    room = whole.shape[1] - size
    tolerance = 1e-5 if rate or kind == "opus" else 0
    for start in [0, 1, room - 1, room, *np.random.default_rng(0).integers(room, size=12).tolist()]:
        found = sp.Audio(rate, seconds=0.1, start=start / per_second, mono=False)(data)
        same(found, whole[:, start : start + size], tolerance)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", ["ogg", "opus"])
@pytest.mark.parametrize("late", [0, 360, 100_000])  # ffmpeg's copy from WebM starts at 360
def test_ogg_segments_up_to_the_last_page_whenever_its_times_start(kind, late):
    data = sound(kind, 6.01, 48_000, 1)
    whole, data = plain(data), delayed(data, late)
    same(sp.Audio()(data), whole, 1e-6)
    for start in [100, *range(whole.shape[1] - 480, 0, -14_000)]:
        found = sp.Audio(seconds=0.01, start=start / 48_000)(data)
        same(found, whole[:, start : start + 480], 1e-5)


def test_a_segment_of_speech_coded_opus_is_close_to_the_slice():
    data = sound("opus", 8.0, 16_000, 1, compression_level=0.98)
    whole = sp.Audio()(data).numpy()
    for start in range(8):
        same(sp.Audio(seconds=1, start=start)(data), whole[:, start * 16_000 :][:, :16_000], 0.02)


def ramp(count):
    samples = np.arange(count, dtype=np.float32)
    soundfile.write(file := io.BytesIO(), samples, 1000, "FLOAT", format="WAV")
    return file.getvalue()


def test_where_segments_start():
    data, random = ramp(14), sp.Audio(seconds=0.01)
    assert {random(data, key)[0, 0].item() for key in range(100)} == {0, 1, 2, 3, 4}
    assert [random(ramp(1000), key)[0, 0].item() for key in range(3)] == [533, 111, 274]
    assert sp.Audio(seconds=0.01, start="center")(data)[0, 0] == 2
    assert sp.Audio(start=0.012)(data).tolist() == [[12, 13]]
    with pytest.raises(sp.DataError, match="ends before start=1"):
        sp.Audio(seconds=1, start=1)(data)


def test_two_fields_get_one_segment_and_each_epoch_another():
    decoder = sp.Audio(1000, seconds=0.01)
    pipe = sp.from_iterable([{"noisy": ramp(900), "clean": ramp(900)}] * 8)
    pipe = pipe.decode({"noisy": decoder, "clean": decoder}).batch(8)
    (first,), (second,) = pipe, pipe
    assert first["noisy"].shape == (8, 1, 10)
    assert first["noisy"].equal(first["clean"]) and not first["noisy"].equal(second["noisy"])


def test_padding_can_be_seen():
    assert sp.Audio(seconds=0.005)(ramp(3)).tolist() == [[0, 1, 2, 0, 0]]
    assert sp.Audio(seconds=0.005, pad="repeat")(ramp(3)).tolist() == [[0, 1, 2, 0, 1]]
    pipe = sp.from_iterable([{"a": ramp(3)}, {"a": ramp(4)}, {"a": b"bad"}])
    pipe = pipe.decode({"a": sp.Audio(1000, seconds=0.004, lengths=True)}, on_error="replace")
    batch = pipe.batch(3).peek()["a"]
    assert batch["samples"][:2].tolist() == [[[0, 1, 2, 0]], [[0, 1, 2, 3]]]
    assert batch["length"].tolist()[:2] == [3, 4]


def test_whole_files_are_listed_or_padded_along_time():
    files = [sound("wav", 0.5), sound("wav", 0.25)]
    pipe = sp.from_iterable([{"a": a} for a in files]).decode({"a": sp.Audio(mono=False)})
    assert [a.shape for a in pipe.batch(2).peek()["a"]] == [(2, 24_000), (2, 12_000)]
    batch = pipe.batch(2, collate=sp.Pad(axis=-1)).peek()
    same(batch["a"][1], np.pad(plain(files[1]), [(0, 0), (0, 12_000)]))
    assert batch["a"].is_contiguous() and batch["a_length"].tolist() == [24_000, 12_000]
    assert len(list(pipe.batch_by_length(40_000, length="a", collate=sp.Pad(axis=-1)))) == 2


class Counted(Source):
    count = 0

    def read_at(self, offset, size):
        self.count += len(data := super().read_at(offset, size))
        return data


@pytest.mark.parametrize("kind", ["wav", "flac", "cbr.mp3", "ogg"])
def test_a_segment_leaves_most_of_the_file_unread(kind):
    options = {"compression_level": 0.0} if kind in ("ogg", "cbr.mp3") else {}
    source = Counted(sound(kind, 40.0, 32_000, 1 + (kind == "ogg"), **options))
    sp.Audio(16_000, seconds=1, start=35)(source)
    assert source.count < source.size / 2


def test_files_that_do_not_say_how_long_they_are():
    flac, mp3, wav = sound("flac"), sound("mp3"), sound("wav")
    same(sp.Audio(mono=False)(without_length(flac)), plain(flac))
    same(sp.Audio(mono=False)(without_length(sound("flac", 0.01))), plain(sound("flac", 0.01)))
    same(sp.Audio(mono=False)(wav[:40] + b"\xff" * 4 + wav[44:]), plain(wav))
    # Only the tag tells which samples the encoder added.
    same(sp.Audio(mono=False)(without_tag(mp3))[:, 1105:][:, :144_000], plain(mp3), 1e-6)


@pytest.mark.parametrize("kind", FORMATS)
def test_tags_around_a_file_are_passed_over(kind):
    data = sound(kind)
    same(sp.Audio()(ID3 + data + b"TAG".ljust(128)), sp.Audio()(data).numpy())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_file_that_is_cut_short_is_an_error_wherever_the_segment_lies(kind):
    data = sound(kind)
    for size in (0, 3, 30, 200, len(data) // 2 + 1, len(data) * 9 // 10 + 1):
        with pytest.raises(sp.DataError):
            sp.Audio(seconds=0.1, start=0)(data[:size])
    with pytest.raises(sp.DataError, match="cut short"):
        sp.Audio()(data[:-1])


@pytest.mark.parametrize("kind", ["flac", "mp3", "cbr.mp3", "ogg", "opus"])
@pytest.mark.parametrize("filler", [bytes(2000), b""])
def test_a_hole_is_an_error(kind, filler):
    data = sound(kind)
    half = len(data) // 2
    with pytest.raises(sp.DataError, match="damaged"):
        sp.Audio(seconds=2, start="center")(data[:half] + filler + data[half + 2000 :])


@pytest.mark.parametrize("format", ["AIFF", "AU", "W64", "CAF"])
def test_a_cut_is_noticed_in_other_formats(format):
    data = sound("wav", 0.5, format=format)
    with pytest.raises(sp.DataError, match="cut short"):
        sp.Audio()(data[: len(data) // 2])


def decoded_by_ffmpeg(data):
    with av.open(io.BytesIO(data)) as file:
        planar = av.AudioResampler("fltp")
        frames = [each for frame in file.decode(audio=0) for each in planar.resample(frame)]
        return np.concatenate([frame.to_ndarray() for frame in frames], 1)


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp4", "aac"), ("mp4", "alac"), ("adts", "aac"), ("webm", "libopus"), ("ogg", "flac"),
     ("wav", "libmp3lame"), ("mp2", "mp2"), ("asf", "wmav2"), ("mpegts", "ac3")],
)  # fmt: skip
def test_what_only_ffmpeg_reads(container, codec):
    data = by_ffmpeg(container, codec, b="128k", **({"aac_pns": "0"} if codec == "aac" else {}))
    expected = decoded_by_ffmpeg(data)[:, : 144_000 if container == "mp4" else None]
    same(sp.Audio(mono=False)(data), expected, 1e-6)
    for start in [0, 0.5, 2.7]:
        part = expected[:, round(48_000 * start) :][:, :12_000].mean(0, keepdims=True)
        same(sp.Audio(seconds=0.25, start=start)(data), part, 1e-5)
    seconds = sp.from_iterable([{"a": data}]).durations("a")
    assert seconds.tolist() == [expected.shape[1] / 48_000]


def test_files_that_recorders_and_cutters_leave():
    wav, mp3 = sound("wav"), sound("mp3")
    for size in (0, len(wav), len(wav) - 8):
        same(sp.Audio(mono=False)(wav[:40] + struct.pack("<I", size) + wav[44:]), plain(wav))
    for data in [bytes(64) + mp3, ID3 + b" " * 7 + mp3, mp3 + b"stray"]:
        same(sp.Audio(mono=False)(data), plain(mp3), 1e-6)
    for kind in ["ogg", "opus"]:
        unmarked = delayed(sound(kind, 3 - 312 / 48_000), 0, flags=3)
        same(sp.Audio(mono=False)(unmarked), plain(unmarked), 1e-6)
    early = delayed(sound("ogg"), -1000)
    same(sp.Audio(mono=False)(early), decoded_by_ffmpeg(early), 1e-6)


@pytest.mark.parametrize("kind", ["mp3", "cbr.mp3", "low.mp3"])
def test_an_mp3_that_was_cut_without_encoding_starts_without_a_burst(kind):
    with av.open(io.BytesIO(sound(kind))) as file:
        frames = [bytes(packet) for packet in file.demux() if packet.size]
    for first in range(20, 40, 3):
        data = b"".join(frames[first : first + 40])
        whole = sp.Audio(mono=False)(data)
        assert whole.shape == (2, 40 * 1152) and whole.abs().max() < 0.8
        same(sp.Audio(mono=False)(frames[first - 1][-50:] + data + frames[0][:50]), whole.numpy())


def test_files_of_different_rates_need_a_rate(tmp_path):
    sp.write_paged([{"a": sound("wav", 1.0, rate)} for rate in (8000, 48_000)], tmp_path)
    files = sp.list_shards(tmp_path).read_paged()
    with pytest.raises(sp.UsageError, match=r"8,000.*Audio\(8000\)"):
        list(files.decode({"a": sp.Audio()}, on_error="skip"))
    assert [s["a"].shape[1] for s in files.decode({"a": sp.Audio("keep")})] == [8000, 48_000]


def test_bad_files_say_what_is_wrong():
    wav = sound("wav", 0.1, subtype="FLOAT")
    for data, message in [
        (b"\0\0\0 ftypM4A ", "neither libsndfile nor FFmpeg"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.mp3", "neither libsndfile nor FFmpeg"),
        (encode(), "no sound"),
        (without_tag(sound("mp3")) + b"TAG".ljust(128) + sound("mp3"), "several were joined"),
        (b"", "cut short"),
        ("a.wav", "not str"),
        (sound("wav", 0.0), "no samples"),
        (wav[:-4] + struct.pack("<f", np.nan), "NaN"),
        (sound("wav", 1.0, 500), "its rate is 500"),
        (sound("ogg") + sound("ogg", 1.0), "several streams"),
        (sound("ogg") * 2, "several streams"),
    ]:
        with pytest.raises(sp.DataError, match=message):
            sp.Audio()(data)


def test_the_limit_counts_what_is_decoded():
    with pytest.raises(sp.DataError, match="288,000 samples, and the limit is 100,000"):
        sp.Audio(1000, max_samples=100_000)(sound("flac"))
    assert sp.Audio(seconds=1, max_samples=100_000)(sound("flac")).shape == (1, 48_000)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 16},
        {"rate": 16e3},
        {"seconds": 0},
        {"seconds": float("nan")},
        {"rate": 16_000, "seconds": 1e6},
        {"start": "middle"},
        {"start": -1},
        {"seconds": 1, "pad": "edge"},
        {"lengths": True},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(sp.UsageError, match=list(options)[-1]):
        sp.Audio(**options)


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(sp.PipeError, match=r"\[audio\]"):
        sp.Audio()


def test_it_is_pickled_and_shown_as_typed():
    decoder = pickle.loads(pickle.dumps(sp.Audio(16_000, seconds=5, mono=False)))
    assert repr(decoder) == "Audio(16000, seconds=5, mono=False)"
    assert repr(sp.Pad()) == "Pad(fields=None, value=0, multiple=1)"


def test_a_failed_read_is_not_taken_for_a_bad_file():
    class Failing(Source):
        def read_at(self, offset, size):
            if offset < 200_000 < offset + size:
                raise KeyboardInterrupt
            return super().read_at(offset, size)

    with pytest.raises(KeyboardInterrupt):
        sp.Audio()(Failing(sound("wav")))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_a_thread_opens_a_file():
    inside, forked, decoder = threading.Event(), threading.Event(), sp.Audio(16_000, seconds=1)

    class Slow(Source):
        def read_at(self, offset, size):
            if sys._getframe(2).f_code.co_name == "readinto":  # libsndfile's own read
                inside.set()
                forked.wait(30)
            return super().read_at(offset, size)

    thread = threading.Thread(target=decoder, args=[Slow(sound("wav", subtype="PCM_24"))])
    thread.start()
    assert inside.wait(30)
    child = multiprocessing.get_context("fork").Process(target=decoder, args=[sound("wav"), 0])
    child.start()
    forked.set()
    thread.join()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_memory_is_flat_over_100_000_clips(tmp_path):
    files = [sound(kind, 0.2, 24_000, 1) for kind in FORMATS] + [sound("flac")[:20_000]]
    sp.write_tar(({"__key__": str(n), "a": files[n % 8]} for n in range(1000)), tmp_path)
    pipe = sp.list_shards(tmp_path).read_tar(["a"]).repeat()
    pipe = pipe.decode({"a": sp.Audio(16_000, seconds=0.05)}, on_error="replace", max_errors=10**6)
    batches, process, sizes = iter(pipe.batch(100)), psutil.Process(), []
    logging.disable()  # pytest would keep every line
    try:
        for count in (100, 900):
            assert sum(len(batch["a"]) for batch in itertools.islice(batches, count)) == 100 * count
            sizes.append(process.memory_info().rss)
    finally:
        logging.disable(logging.NOTSET)
    assert sizes[1] - sizes[0] < 8 << 20
