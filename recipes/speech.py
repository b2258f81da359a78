"""Utterances with transcripts, in WebDataset shards or Parquet files, batched by duration.

Batches hold `audio` of (B, samples), padded with zeros, `audio_length`, `text` and, with
`tokenize`, `tokens`. A sample whose audio is damaged or whose transcript is missing is replaced
with another of its length, so that ranks stay in step. It needs the extra `audio`.

The examples below use this data:

>>> import io, numpy as np, soundfile, shardpipes as sp
>>> soundfile.write(flac := io.BytesIO(), np.zeros(8000), 8000, format="FLAC")
>>> _ = sp.write_tar([{"__key__": "a", "flac": flac.getvalue(), "txt": "hush"}], "speech")
"""

import json
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import shardpipes as sp

__all__ = ["prepare", "train", "val"]

_EXTENSIONS = ["flac", "wav", "mp3", "ogg", "opus", "oga"]
_Tokenize = Callable[[list[str]], Any] | None


def train(
    source: Any,
    batch_size: int,
    *,
    batch_seconds: float | None = None,
    max_seconds: float | None = None,
    rate: int = 16_000,
    tokenize: _Tokenize = None,
    audio: str | None = None,
    text: str | None = None,
    duration: str | None = None,
) -> sp.Pipe:
    """Batches of similar durations, made anew in each epoch. The shortest may not fill theirs.

    Args:
        source: Tars, Parquet files, their folder, or a split on the Hub.
        batch_size: The most samples in a batch of one rank.
        batch_seconds: The most audio in a batch, with its padding.
        max_seconds: Leave out longer utterances, with a warning.
        rate: The samples a second.
        tokenize: Takes a batch's transcripts. It runs in the workers.
        audio: The column of the audio, by default "audio"; or its extension, by default any.
        text: The column of the transcripts, by default "text"; or their extension, by default
            "txt". Of "json", the entry "text" is taken.
        duration: A Parquet column of seconds. It saves reading every header at the first start.

    >>> from shardpipes.recipes import speech
    >>> speech.train("speech", 1).peek()["audio"].shape
    torch.Size([1, 16000])
    """
    samples, audio, text = _read(source, audio, text)
    seconds = samples.durations(audio) if duration is None else _listed(source, duration)
    kept = seconds <= (np.inf if max_seconds is None else max_seconds)
    if not kept.all():
        warnings.warn(
            f"{(~kept).sum():,} of {len(kept):,} utterances are left out: they are longer than "
            f"max_seconds={max_seconds}, or have no duration.",
            stacklevel=2,
        )
    samples = _decode(samples.select(kept), audio, text, rate)
    return (
        _bucket(samples, seconds[kept], audio, batch_size, batch_seconds)
        .split_by_rank()
        .split_by_worker()
        .map(partial(_finish, audio=audio, text=text, tokenize=tokenize))
    )


def val(
    source: Any,
    batch_size: int,
    *,
    rate: int = 16_000,
    tokenize: _Tokenize = None,
    audio: str | None = None,
    text: str | None = None,
) -> sp.Pipe:
    """Every utterance, whole and in the stored order. `valid` is false on replacements too.

    Args:
        source, batch_size, rate, tokenize, audio, text: As in `train`.

    >>> from shardpipes.recipes import speech
    >>> speech.val("speech", 1).peek()["text"]
    ['hush']
    """
    samples, audio, text = _read(source, audio, text)
    return (
        _decode(samples.split_by_rank(mask="valid").split_by_worker(), audio, text, rate)
        .batch(batch_size, collate=sp.Pad([audio], axis=-1))
        .map(partial(_finish, audio=audio, text=text, tokenize=tokenize))
    )


def prepare(source: Any) -> None:
    """Write an index beside each tar. Without them, every start scans all the tars.

    Args:
        source: The tars, or their folder.

    >>> from shardpipes.recipes import speech
    >>> speech.prepare("speech")
    """
    for shard in sp.list_shards(source):
        sp.index_tar(shard)


def _read(source: Any, audio: str | None, text: str | None) -> tuple[sp.Pipe, str, str]:
    """The samples, and the names of their two fields."""
    shards = sp.list_shards(source)
    if ".parquet" in next(iter(shards.split_by_rank(rank=0, world_size=1))).path:
        audio, text = audio or "audio", text or "text"
        return shards.read_parquet([audio, text]), audio, text
    merge, text = {"audio": [audio] if audio else [*_EXTENSIONS, "audio"]}, text or "txt"
    return shards.read_tar(["audio", text], merge=merge, index=True), "audio", text


def _listed(source: Any, column: str) -> Any:
    """A column of Parquet files, whole on every rank."""
    shards = sp.list_shards(source).split_by_rank(rank=0, world_size=1)
    batches = shards.read_parquet([column]).batch(1 << 16)
    return np.concatenate([np.asarray(batch[column], float) for batch in batches])


def _decode(samples: sp.Pipe, audio: str, text: str, rate: int) -> sp.Pipe:
    transcript = _of_json if text.endswith("json") else _transcript
    return samples.decode({audio: sp.Audio(rate), text: transcript}, on_error="replace")


def _bucket(samples: sp.Pipe, seconds: Any, audio: str, size: int, most: float | None) -> sp.Pipe:
    longest = float(seconds.max(initial=0))
    if most is not None and longest > most:
        raise sp.UsageError(
            f"an utterance of {longest:g} seconds does not fit batch_seconds={most}. Raise that, "
            "or pass max_seconds=."
        )
    pad = sp.Pad([audio], axis=-1)
    return samples.bucket(seconds, size=size, max_tokens=most or size * (longest + 1), collate=pad)


def _transcript(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise sp.DataError(f"a transcript must be text, not {value!r:.80}")
    return value if isinstance(value, str) else value.decode()


def _of_json(value: Any) -> str:
    return _transcript(json.loads(value)["text"])


def _finish(batch: dict[str, Any], audio: str, text: str, tokenize: _Tokenize) -> dict[str, Any]:
    sound = {"audio": batch.pop(audio)[:, 0], "audio_length": batch.pop(f"{audio}_length")}
    batch |= {**sound, "text": batch.pop(text)}
    if tokenize is not None:
        batch["tokens"] = tokenize(batch["text"])
    return batch
