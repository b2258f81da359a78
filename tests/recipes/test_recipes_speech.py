import json

import pytest
import torch
from support.sounds import sound

import shardpipes as sp
from shardpipes.recipes import speech

KINDS = ["wav", "flac", "mp3", "ogg", "opus"]
SECONDS = [(1 + n * 7 % 12) / 10 for n in range(30)]
FILES = [sound(KINDS[n % 5], s, 16_000 if n % 2 else 24_000, 1) for n, s in enumerate(SECONDS)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))


def write(kind, folder, files=FILES, texts=None):
    """The source, and the arguments that name its fields."""
    texts = texts or [str(n) for n in range(30)]
    if kind.startswith("parquet"):
        datasets = pytest.importorskip("datasets")
        sounds = [{"bytes": data, "path": "a"} for data in files]
        table = datasets.Dataset.from_dict({"clip": sounds, "words": texts, "s": SECONDS})
        table.cast_column("clip", datasets.Audio()).to_parquet(folder / "a.parquet", batch_size=8)
        return folder / "a.parquet", {"audio": "clip", "text": "words"}
    samples = [{"__key__": str(n), KINDS[n % 5]: data} for n, data in enumerate(files)]
    for sample, text in zip(samples, texts, strict=True):
        if text:
            sample[kind] = json.dumps({"text": text}).encode() if kind == "json" else text
    sp.write_tar(samples, folder / "tars")
    speech.prepare(folder / "tars")
    return folder / "tars", {"text": "json"} if kind == "json" else {}


def numbers(batch):
    """Which utterances a batch holds, each of which must have its own sound."""
    found = list(map(int, batch["text"]))
    for n, row, length in zip(found, batch["audio"], batch["audio_length"], strict=True):
        assert row[:length].equal(sp.Audio(16_000)(FILES[n])[0]) and not row[length:].any()
    return found


@pytest.mark.parametrize("kind", ["txt", "json", "parquet", "parquet with durations"])
def test_training_batches_hold_similar_durations(kind, tmp_path):
    source, names = write(kind, tmp_path)
    names |= {"duration": "s"} if "durations" in kind else {}
    pipe = speech.train(source, 4, batch_seconds=3, tokenize=len, **names)
    batches = list(pipe)
    assert len(batches) == len(pipe)
    assert sorted(n for batch in batches for n in numbers(batch)) == list(range(30))
    assert {*batches[0]} == {"audio", "audio_length", "text", "tokens"}
    assert max(b["tokens"] for b in batches) == 4
    assert max(b["audio"].numel() for b in batches) <= 48_000
    assert sum(b["audio"].numel() for b in batches) < 1.25 * sum(SECONDS) * 16_000
    assert [b["text"] for b in pipe] != [b["text"] for b in batches]


def test_long_utterances_are_refused_or_left_out_aloud(tmp_path):
    source, _ = write("txt", tmp_path)
    with pytest.raises(sp.UsageError, match=r"1\.2 seconds"):
        speech.train(source, 4, batch_seconds=1)
    with pytest.warns(UserWarning, match="5 of 30 utterances are left out"):
        pipe = speech.train(source, 4, max_seconds=1)
    assert max(batch["audio"].shape[1] for batch in pipe) == 16_000


@pytest.mark.parametrize("kind", ["txt", "parquet"])
def test_bad_samples_keep_ranks_in_step_and_are_marked(kind, tmp_path, monkeypatch):
    texts = [None if n == 20 else str(n) for n in range(30)]
    source, names = write(kind, tmp_path, [FILES[0][:-99], *FILES[1:]], texts)
    monkeypatch.setenv("WORLD_SIZE", "4")
    seen, steps = [], set()
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        with pytest.warns(UserWarning, match="1 of 30"):
            steps.add(len([numbers(batch) for batch in speech.train(source, 3, **names)]))
        for batch in speech.val(source, 3, **names):
            seen += torch.tensor(numbers(batch))[batch["valid"]].tolist()
    assert steps == {3} and sorted(seen) == [n for n in range(30) if n not in (0, 20)]
