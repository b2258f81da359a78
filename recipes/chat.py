"""Fine-tuning on conversations. Batches hold packed `input_ids`, `position_ids` and `labels`.

Only the assistant's turns have labels.
"""

import os
import re
from functools import partial
from typing import Any, Literal

import numpy as np

import shardpipes as sp
from shardpipes.writing import Written

__all__ = ["prepare", "train", "val"]

Overflow = Literal["split", "truncate", "drop"] | None


def prepare(
    source: Any, out_dir: Any, tokenizer: Any, *, field: str = "messages", **options: Any
) -> Written:
    """Apply the chat template, tokenize and label, on all `workers`.

    Args:
        source: Files that `open_dataset` opens, a pipe, or a dataset or iterable of dicts.
        out_dir: The folder to write.
        tokenizer: One of transformers, with a chat template.
        field: Holds each conversation, as a list of dicts with `role` and `content`.
        **options: For `write_paged`.

    >>> from shardpipes.recipes import chat
    >>> class Tokenizer:  # in place of AutoTokenizer.from_pretrained(...)
    ...     def get_chat_template(self, tools):
    ...         return "{% generation %}"
    ...     def apply_chat_template(self, messages, **options):
    ...         return {"input_ids": [5, 6, 7], "assistant_masks": [0, 0, 1]}
    >>> turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    >>> _ = chat.prepare([{"messages": turns}] * 4, "data", Tokenizer())
    """
    if isinstance(source, str | os.PathLike):
        source = sp.open_dataset(source)
    samples = source if isinstance(source, sp.Pipe) else sp.from_iterable(source)
    types = {"input_ids": "ragged", "labels": "ragged"}
    labelled = samples.map(partial(_labelled, tokenizer, field))
    return sp.write_paged(labelled, out_dir, types=types, **options)


def train(
    source: Any, batch_size: int, *, length: int = 4096, overflow: Overflow = None
) -> sp.Pipe:
    """Shuffled rows of packed conversations.

    Args:
        source: The folder that `prepare` wrote.
        batch_size: The rows in a batch of one rank.
        length: The tokens in a row.
        overflow: What becomes of longer conversations, as in `Pipe.pack`. They lose their ends.

    >>> from shardpipes.recipes import chat
    >>> chat.train("data", 1, length=6).peek()["labels"].tolist()
    [[-100, -100, 7, -100, -100, 7]]
    """
    return (
        sp.list_shards(source)
        .shuffle_shards()
        .split_by_rank()
        .split_by_worker()
        .read_paged(["input_ids", "labels"])
        .pack(length, overflow=overflow)
        .shuffle(100_000)
        .batch(batch_size, drop_last=True)
    )


def val(source: Any, batch_size: int, *, length: int = 4096, overflow: Overflow = None) -> sp.Pipe:
    """Every row once.

    Args:
        source, batch_size, length, overflow: As in `train`.

    >>> from shardpipes.recipes import chat
    >>> chat.val("data", 2, length=6).peek()["input_ids"].shape
    torch.Size([2, 6])
    """
    return (
        sp.list_shards(source)
        .split_by_rank(mask="valid")
        .split_by_worker()
        .read_paged(["input_ids", "labels"])
        .pack(length, overflow=overflow)
        .batch(batch_size)
    )


def _labelled(tokenizer: Any, field: str, sample: dict[str, Any]) -> dict[str, Any]:
    messages, tools = list(sample[field]), sample.get("tools")
    render = partial(tokenizer.apply_chat_template, tools=tools)
    if re.search(r"\{%-?\s*generation\s*-?%\}", tokenizer.get_chat_template(tools=tools)):
        encoded = render(messages, return_dict=True, return_assistant_tokens_mask=True)
        learned = np.array(encoded["assistant_masks"], bool)
    else:
        text = render(messages, tokenize=False)
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
        learned = np.zeros(len(starts), bool)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant":
                first, stop = _span(partial(render, tokenize=False), messages[: turn + 1], text)
                learned |= (ends > first) & (starts < stop)
    if not learned.any():
        raise sp.DataError(
            "a conversation has no turn with the role 'assistant', so nothing of it would be "
            "learned. Rename its roles with map(), or leave it out with filter()."
        )
    ids = np.array(encoded["input_ids"], np.int32)
    return {"input_ids": ids, "labels": np.where(learned, ids, np.int32(-100))}


def _span(render: Any, messages: list[Any], text: str) -> tuple[int, int]:
    """The characters of `text` that the model would write for the last of `messages`."""
    if len(messages) == 1:
        raise sp.DataError("a conversation starts with the assistant. Put a system message first.")
    prompt, whole = render(messages[:-1], add_generation_prompt=True), render(messages).rstrip()
    if not (text.startswith(prompt) and text.startswith(whole)):
        raise sp.DataError(
            "the chat template writes a turn differently once others follow it, so the assistant's "
            "turns cannot be found. Mark them in it with {% generation %} and {% endgeneration %}."
        )
    return len(prompt), len(whole)
