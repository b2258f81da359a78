"""Token ids, for pretraining.

Batches hold `input`, and `target`, which is one token further on. With `pack`, they hold whole
documents as transformers takes them: `input_ids`, `position_ids` and `labels`.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

import shardpipes as sp
from shardpipes.writing import Written

__all__ = ["prepare", "train", "val"]

Mode = Literal["best_fit", "concat"]
_LLM_C_MAGICS = [magic.to_bytes(4, "little") for magic in (20240520, 20240801)]
_EOS_NAMES = {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"}


def prepare(
    source: Any,
    out_dir: Any,
    tokenizer: Any,
    *,
    field: str = "text",
    eos_id: int | Literal[False] | None = None,
    dtype: Any = "int32",
    **options: Any,
) -> Written:
    """Tokenize documents on all `workers`, for `train` and `val` with `pack`.

    Args:
        source: Files of any format, a pipe, or a dataset or iterable of texts or dicts.
        out_dir: The folder to write.
        tokenizer: A function from a text to its ids, or an object with such a method `encode`.
        field: Holds the text of a dict.
        eos_id: Ends each document. By default, the tokenizer's own. With False, none does.
        dtype: The type in which ids are stored. "uint16" halves the files, where it fits.
        **options: For `write_paged`.

    >>> from shardpipes.recipes import tokens
    >>> _ = tokens.prepare(["some text", "more"] * 4, "data", str.encode, eos_id=0)
    """
    if isinstance(source, str | os.PathLike):
        source = sp.list_shards(source).read(fields=[field])
    texts = source if isinstance(source, sp.Pipe) else sp.from_iterable(source)
    eos_id = _eos_of(tokenizer) if eos_id is None else None if eos_id is False else eos_id
    documents = texts.map(partial(_tokenized, tokenizer, field, eos_id, np.dtype(dtype).name))
    return sp.write_paged(documents, out_dir, types={"input_ids": "ragged"}, **options)


def train(
    source: Any,
    batch_size: int,
    *,
    length: int = 1024,
    dtype: Any = None,
    weights: Sequence[float] | Mapping[int, Sequence[float]] | None = None,
    sequences: int | None = None,
    pack: Mode | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> sp.Pipe:
    """Shuffled sequences of `length` tokens.

    Args:
        source: Files of token ids, or the folder that `prepare` wrote.
        batch_size: The sequences in a batch of one rank.
        length: The tokens in a sequence.
        dtype: The type of the ids, such as "uint16", in files that have no header.
        weights: Makes `source` a list of corpora, and gives the share of each. An epoch lasts
            until all have been seen, and repeats those that end sooner. A dict is a schedule, from
            a count of sequences on all ranks to the weights from there on.
        sequences: How many an epoch has on all ranks together. A schedule needs it.
        pack: Fill the sequences with documents, in this mode of `Pipe.pack`.
        bos_id, eos_id: For `pack`, the token that starts or ends each document of flat files.

    >>> from shardpipes.recipes import tokens
    >>> tokens.train("data", 2, length=16, pack="best_fit").peek()["input_ids"].shape
    torch.Size([2, 16])
    """
    if weights is not None and not isinstance(source, list | tuple):
        raise sp.UsageError("with weights, source must be a list with one corpus for each weight")
    sources = [source] if weights is None else source
    corpora = [
        corpus.shuffle_shards()
        for corpus in _corpora(sources, length, dtype, pack, bos_id=bos_id, eos_id=eos_id)
    ]
    if sequences is None:
        mixed = sp.mix(corpora, weights, until="all").split_by_rank().split_by_worker()
        batches = mixed.shuffle(100_000).batch(batch_size, drop_last=True)
    else:  # nothing may reorder a schedule, so ranks take its batches in turn
        mixed = sp.mix([corpus.shuffle(100_000) for corpus in corpora], weights, length=sequences)
        batches = mixed.batch(batch_size, drop_last=True).split_by_rank().split_by_worker()
    return batches if pack else batches.map(_shifted)


def val(
    source: Any,
    batch_size: int,
    *,
    length: int = 1024,
    dtype: Any = None,
    pack: Mode | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> sp.Pipe:
    """Each token once. Without `pack`, not the first, nor a last part shorter than `length`.

    Args:
        source, batch_size, length, dtype, pack, bos_id, eos_id: As in `train`.

    >>> from shardpipes.recipes import tokens
    >>> import numpy as np
    >>> np.save("ids.npy", np.arange(7))
    >>> tokens.val("ids.npy", 2, length=3).peek()["target"].tolist()
    [[1, 2, 3], [4, 5, 6]]
    """
    (corpus,) = _corpora([source], length, dtype, pack, bos_id=bos_id, eos_id=eos_id)
    batches = corpus.split_by_rank(mask="valid").split_by_worker().batch(batch_size)
    return batches if pack else batches.map(_shifted)


def _corpora(
    sources: Sequence[Any], length: int, dtype: Any, pack: Mode | None, **marks: Any
) -> list[sp.Pipe]:
    files = [sp.list_shards(source) for source in sources]
    if pack:
        documents = [
            shards.read_paged(["input_ids"])
            if _is_paged(shards)
            else shards.read_tokens(dtype, **marks)
            for shards in files
        ]
        return [each.pack(length, mode=pack) for each in documents]
    if any(map(_is_paged, files)) or any(token is not None for token in marks.values()):
        raise sp.UsageError('documents must be packed: pass pack="best_fit" or pack="concat"')
    window = sp.Window(length + 1, stride=length)
    if any(map(_is_llm_c, files)):
        return [shards.read_tokens(dtype, window=window) for shards in files]
    # Checkpoints of these chains know their data by this reader and field.
    return [s.read_npy("tokens", dtype=_checked_dtype(s, dtype), window=window) for s in files]


def _is_paged(shards: sp.Pipe) -> bool:
    return bool(shards.peek().path.endswith(".pages"))


def _first_bin(shards: sp.Pipe) -> sp.Shard | None:
    return next((shard for shard in shards if shard.path.endswith(".bin")), None)


def _is_llm_c(shards: sp.Pipe) -> bool:
    with (_first_bin(shards) or shards.peek()).open() as file:
        return file.read(4) in _LLM_C_MAGICS


def _checked_dtype(shards: sp.Pipe, dtype: Any) -> Any:
    """`dtype`, or else the type in Megatron's index. `read_tokens` refuses one that differs."""
    first = _first_bin(shards) and shards.read_tokens(dtype).peek()["input_ids"]
    return first.dtype.name if dtype is None and isinstance(first, np.ndarray) else dtype


def _eos_of(tokenizer: Any) -> int:
    """The id that ends a document, in transformers, tiktoken, SentencePiece or tokenizers."""
    for name in ("eos_token_id", "sep_token_id", "eot_token", "eos_id"):
        found = getattr(tokenizer, name, None)
        if isinstance(found := found() if callable(found) else found, int) and found >= 0:
            return found
    added: Any = getattr(tokenizer, "get_added_tokens_decoder", dict)()
    if len(ids := [number for number, token in added.items() if token.content in _EOS_NAMES]) != 1:
        raise sp.UsageError(
            "the tokenizer does not tell which token ends a document, so a model could not learn "
            "to stop. Pass eos_id=, or eos_id=False if no token should be added."
        )
    return int(ids[0])


def _tokenized(tokenizer: Any, field: str, eos_id: int | None, dtype: str, sample: Any) -> Any:
    text = sample if isinstance(sample, str) else sample[field]
    encoded = getattr(tokenizer, "encode", tokenizer)(text)
    ids = np.array(list(getattr(encoded, "ids", encoded)), np.int64)
    if eos_id is not None and eos_id not in ids[-1:]:
        ids = np.append(ids, eos_id)
    if ((stored := ids.astype(dtype)) != ids).any():
        raise sp.DataError(f"the id {ids.max()} does not fit {dtype}; pass dtype='int32'")
    return {"input_ids": stored}


def _shifted(batch: dict[str, Any]) -> dict[str, Any]:
    tokens = batch.pop("tokens" if "tokens" in batch else "input_ids")
    if tokens.ndim != 2 or tokens.is_floating_point():
        raise sp.DataError(
            f"token files must be flat arrays of integers, but each item is {tokens.dtype} of "
            f"shape {tuple(tokens.shape[2:])}. Save them as ids.ravel().astype('uint32')."
        )
    return {
        **batch,
        "input": tokens[:, :-1].long().contiguous(),
        "target": tokens[:, 1:].long().contiguous(),
    }
