"""Sound in the readers: one field for all formats, durations, and buckets of them."""

import pickle

import numpy as np
import pytest
import soundfile
from support.servers import file_server
from support.sounds import plain, sound
from torch.utils.data import DataLoader

import shardpipes as sp

KINDS = ["wav", "flac", "mp3", "ogg", "opus"]
SECONDS = [(1 + n * 7 % 12) / 10 for n in range(30)]
FILES = [sound(KINDS[n % 5], s, 16_000 if n % 2 else 24_000, 1) for n, s in enumerate(SECONDS)]
MERGE = {"audio": KINDS}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def tars(folder, files=FILES):
    samples = [{"__key__": f"{n:02}", KINDS[n % 5]: f, "cls": n} for n, f in enumerate(files)]
    sp.write_tar(samples, folder / "tars")
    return sp.list_shards(folder / "tars")


def source_of(name, folder):
    if name == "tar":
        return tars(folder).read_tar(merge=MERGE), "audio"
    if name == "files":
        paths = [folder / f"{n:02}.{KINDS[n % 5]}" for n in range(30)]
        for path, data in zip(paths, FILES, strict=True):
            path.write_bytes(data)
        (folder / "list.txt").write_text("".join(f"{path.name} 0\n" for path in paths))
        return sp.file_list(folder / "list.txt"), "data"
    if name == "paged":
        sp.write_paged([{"audio": data} for data in FILES], folder / "paged")
        return sp.list_shards(folder / "paged").read_paged(), "audio"
    datasets = pytest.importorskip("datasets")
    column = [{"bytes": data, "path": None} for data in FILES]
    table = datasets.Dataset.from_dict({"audio": column}).cast_column("audio", datasets.Audio())
    if name == "datasets":
        return sp.from_iterable(table.cast_column("audio", datasets.Audio(decode=False))), "audio"
    table.to_parquet(folder / "a.parquet", batch_size=8)
    return sp.list_shards(folder / "a.parquet").read_parquet(), "audio"


@pytest.mark.parametrize("name", ["tar", "files", "paged", "parquet", "datasets"])
def test_durations_need_no_decoding_and_plain_decode_leaves_bytes(name, tmp_path, monkeypatch):
    pipe, field = source_of(name, tmp_path)
    assert name == "datasets" or [sample[field] for sample in pipe.decode()] == FILES
    found = [sample[field] for sample in pipe.decode({field: sp.Audio("keep")})]
    for samples, data in zip(found, FILES, strict=True):
        np.testing.assert_allclose(samples, plain(data), atol=1e-6)
    monkeypatch.setattr(soundfile.SoundFile, "buffer_read_into", lambda *_: pytest.fail("decoded"))
    assert pipe.durations(field).tolist() == SECONDS
    if name != "datasets":
        monkeypatch.setattr(soundfile.SoundFile, "__init__", lambda *_, **__: pytest.fail("opened"))
        some = [7, 2, 1, 3]
        assert pipe.select(some).durations(field).tolist() == [SECONDS[n] for n in some]


def test_kept_durations_follow_changed_files(tmp_path):
    pipe, field = source_of("files", tmp_path)
    assert pipe.durations(field)[0] == 0.1
    (tmp_path / "00.wav").write_bytes(FILES[1])
    assert pipe.durations(field)[0] == SECONDS[1]


@pytest.mark.parametrize("index", [True, False])
def test_mixed_extensions_reach_one_batch(index, tmp_path):
    pipe = tars(tmp_path).read_tar(["audio", "cls"], merge=MERGE, index=index)
    pipe = pickle.loads(pickle.dumps(pipe))
    batch = pipe.decode({"audio": sp.Audio(8000, seconds=0.1, start=0)}).batch(30).peek()
    assert sorted(batch) == ["audio", "cls"] and batch["cls"].tolist() == list(range(30))
    for row, data in zip(batch["audio"], FILES, strict=True):
        assert row.allclose(sp.Audio(8000)(data)[:, :800], atol=1e-6)


@pytest.mark.parametrize("index", [True, False])
def test_merge_takes_the_first_extension_that_a_sample_has(index, tmp_path):
    samples = [{"a": b"1", "b": b"2"}, {"a": b"3"}, {"c": b"4"}]
    sp.write_tar([{"__key__": str(n), **s} for n, s in enumerate(samples)], tmp_path / "t")
    shards = sp.list_shards(tmp_path / "t")
    found = list(shards.read_tar(merge={"x": ["b", "A", "z"]}, index=index))
    assert [s.pop("__key__") for s in found] == ["0", "1", "2"]
    assert found == [{"x": b"2"}, {"x": b"3"}, {"c": b"4"}]
    with pytest.raises(sp.DataError, match="choose another name"):
        list(shards.read_tar(merge={"c": ["a", "b"]}, index=index))
    with pytest.raises(sp.UsageError, match="has no field"):
        list(shards.read_tar(["x"], merge={"x": ["y", "z"]}, index=index))
    with pytest.raises(sp.UsageError, match="merge must be like"):
        shards.read_tar(merge={"x": "a;b"}, index=index)


def test_buckets_of_decoded_sound_stay_indexed_under_forked_workers(tmp_path):
    pipe = tars(tmp_path).read_tar(merge=MERGE).decode({"audio": sp.Audio(8000)})
    pipe = pipe.bucket("audio", max_tokens=20_000, collate=sp.Pad(axis=-1)).split_by_worker()
    pipe.peek()
    pipe.set_epoch(0)
    batches = list(DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork"))
    assert len(batches) == len(pipe) < 15
    assert sorted(n for batch in batches for n in batch["cls"].tolist()) == list(range(30))
    for batch, again in zip(batches, pipe, strict=True):
        assert batch["audio"].numel() <= 20_000 and batch["audio"].equal(again["audio"])
        assert batch["audio_length"].tolist() == [round(SECONDS[n] * 8000) for n in batch["cls"]]


def test_bad_files_have_no_duration_and_follow_on_error(tmp_path):
    files = [data[:-300] if n in (1, 2, 3, 4, 5) else data for n, data in enumerate(FILES)]
    files[1] = FILES[1][:9000]
    samples = tars(tmp_path, files).read_tar(merge=MERGE)
    with pytest.warns(UserWarning, match="5 of 30 samples.*position 1;"):
        assert np.flatnonzero(np.isnan(samples.durations("audio"))).tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(sp.DataError, match="in any sample"):
        samples.durations("cls")

    def labels(on_error):
        pipe = samples.decode({"audio": sp.Audio(8000)}, on_error=on_error)
        return [n for b in pipe.bucket("audio", max_tokens=40_000) for n in b["cls"].tolist()]

    with pytest.raises(sp.DataError, match=r"\.tar, sample [1-5] .*'audio'.*cut short"):
        labels("raise")
    assert len(found := labels("replace")) == 30 and {*found} == {0, *range(6, 30)}
    assert len(list(samples.decode({"audio": sp.Audio("keep")}, on_error="skip"))) == 25


def test_bucket_refuses_to_measure_another_axis_than_is_padded():
    pipe = sp.from_iterable([{"mel": np.zeros((80, n))} for n in (5, 9)])
    with pytest.raises(sp.UsageError, match="pads the last"):
        pipe.bucket("mel", max_tokens=500, collate=sp.Pad(axis=-1))


def test_remote_segments_and_durations_fetch_little(tmp_path):
    data = sound("flac", 100.0)
    sp.write_tar([{"__key__": str(n), "flac": data} for n in range(2)], tmp_path / "www")
    decoder = sp.Audio(16_000, seconds=1, start=60)
    with file_server(tmp_path / "www") as server:
        samples = sp.list_shards(f"{server.url}/shard-000000.tar").read_tar()
        assert samples.durations("flac").tolist() == [100, 100]
        (batch,) = samples.decode({"flac": decoder}).batch(2)
        assert 0 < server.fetched() < len(data) / 2
    assert batch["flac"][1].equal(decoder(data))
