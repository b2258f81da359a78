"""Fine-tuning on conversations. Batches hold packed `input_ids`, `position_ids` and `labels`.

Only the assistant's turns have labels.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

import shardpipes as sp
from shardpipes.writing import Written

__all__ = ["prepare", "train", "val"]

Overflow = Literal["split", "truncate", "drop"] | None
Message = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_DIALOGUE = ("user", "assistant", "user", "assistant")
_ANCHOR = re.compile("\ufdd0\\d+\ufdd1")  # Unicode keeps these two out of all text
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")
_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*$")


def prepare(
    source: Any, out_dir: Any, tokenizer: Any, *, field: str = "messages", **options: Any
) -> Written:
    """Apply the chat template, tokenize and label, on all `workers`.

    Args:
        source: Files of any format, a pipe, or a dataset or iterable of dicts.
        out_dir: The folder to write.
        tokenizer: One of transformers, with a chat template.
        field: Holds each conversation, as a list of dicts with `role` and `content`, or with
            ShareGPT's `from` and `value`. Without it, `conversations` does, or `prompt` and
            `completion`.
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
        source = sp.list_shards(source).read()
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
    messages, answers, tools = _conversation(sample, field)
    options = {"tools": tools, **_without_nulls(sample.get("chat_template_kwargs") or {})}
    apply = partial(tokenizer.apply_chat_template, **options)
    template = tokenizer.get_chat_template(tools=tools)
    is_marked = re.search(r"\{%-?\s*generation\s*-?%\}", template)
    by_marks = is_marked and len(answers) == sum(m["role"] == "assistant" for m in messages)
    render, errors = partial(apply, tokenize=False), []
    for form in _forms(messages):
        try:
            whole = render(anchored := [_anchored(m, n) for n, m in enumerate(form)])
            _check_nothing_is_lost(anchored, whole)
            if by_marks:
                ids, learned = _by_marks(tokenizer, apply, form)
            elif _ANCHOR.sub("", whole) == render(form):
                ids, learned = _by_text(tokenizer, render, anchored, whole, answers)
            else:
                raise ValueError("it changes a message; mark the turns with {% generation %}")
            if not learned.any():
                raise ValueError("it marks no token")
            return {"input_ids": ids, "labels": np.where(learned, ids, np.int32(-100))}
        except Exception as error:  # a template may raise anything on a form that it does not take
            errors.append(error)
    raise sp.DataError(
        f"the chat template cannot write this conversation: {errors[0]}. Use another template, or "
        "change the conversation with map()."
    ) from errors[0]


def _conversation(sample: dict[str, Any], field: str) -> tuple[list[Message], list[int], Any]:
    """The messages of a sample, the numbers of those to learn, and its tools."""
    prompt, turns = [], next(filter(None, map(sample.get, [field, "conversations"])), None)
    if turns is None and sample.get("prompt") and sample.get("completion"):
        prompt, turns = _turns(sample["prompt"], "user"), _turns(sample["completion"], "assistant")
    turns = json.loads(turns) if isinstance(turns, str) else turns
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise sp.DataError(
            f"a sample has no list of messages in {field!r} or 'conversations', and no 'prompt' "
            f"and 'completion'. Name the field with field=, among {list(sample)}."
        )
    # A table gives every dict the keys of all others, as nulls. Elsewhere a null is a value.
    padded = any(t.get("role") == "user" and "tool_calls" in t for t in [*prompt, *turns])
    messages = [_message(turn, padded) for turn in [*prompt, *turns]]
    if (system := sample.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    answers = [
        number
        for number in range(max(1, len(messages) - len(turns)), len(messages))
        if messages[number]["role"] == "assistant" and messages[number].get("weight", 1)
    ]
    if not answers:
        raise sp.DataError(
            "a conversation has no turn with the role 'assistant' after its first, so nothing of "
            "it would be learned. Rename its roles with map(), or leave it out with filter()."
        )
    tools = sample.get("tools") or "null"
    tools = json.loads(tools) if isinstance(tools, str) else _without_nulls(tools, not padded)
    return messages, answers, tools or None


def _turns(value: Any, role: str) -> list[Message]:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _message(turn: Message, padded: bool) -> Message:
    """A turn with `role` and `content`, and with the arguments of its calls as dicts."""
    message = _without_nulls(turn) if padded else {n: v for n, v in turn.items() if v is not None}
    if "role" not in message:
        if "from" not in message:
            raise sp.DataError(
                f"a turn needs role and content, or from and value; not {list(turn)}"
            )
        role, value = message.pop("from"), message.pop("value", "")
        if role == "function_call":
            calls = calls if isinstance(calls := json.loads(value), list) else [calls]
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
            role, value = "assistant", ""
        message |= {"role": _SHAREGPT_ROLES.get(role, role), "content": value}
    return _with_arguments({**message, "content": message.get("content", "")}, _parsed)


def _without_nulls(value: Any, keeps_defaults: bool = False) -> Any:
    if isinstance(value, list):
        return [_without_nulls(part, keeps_defaults) for part in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _without_nulls(part, keeps_defaults)
        for name, part in value.items()
        if part is not None or (keeps_defaults and name == "default")
    }


def _parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError:  # some tools take plain text
        return arguments


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    """The message with `change(arguments)` in each call. No calls are as good as no key."""
    changed = []
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        function = {**function, "arguments": change(function.get("arguments", {}))}
        changed.append({**call, "function": function} if "function" in call else function)
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return {**rest, "tool_calls": changed} if changed else rest


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation in each of the forms that templates ask for."""
    yield messages
    yield [_with_arguments(m, partial(json.dumps, ensure_ascii=False)) for m in messages]
    yield [{**m, "content": _parts(m["content"])} for m in messages]


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _by_marks(tokenizer: Any, apply: Any, messages: list[Message]) -> tuple[Any, Any]:
    """The ids, and which of them the template marks. An end token right after a mark counts."""
    encoded = apply(messages, return_dict=True, return_assistant_tokens_mask=True)
    ids, learned = (
        np.array(encoded["input_ids"], np.int32),
        np.array(encoded["assistant_masks"]) > 0,
    )
    is_end = ids == getattr(tokenizer, "eos_token_id", None)
    learned[1:] |= learned[:-1] & ~is_end[:-1] & is_end[1:]
    return ids, learned


def _by_text(
    tokenizer: Any, render: Any, anchored: list[Message], whole: str, answers: list[int]
) -> tuple[Any, Any]:
    """The ids, and which of them the model would write: from its prompt to the token that stops it.

    A template may write a turn differently once others follow. So each message has an anchor, and
    the start of the conversation is compared with the `whole` only from its last anchor on.
    """
    closing, ends_with_next_role, always_prompts = _habits(render, anchored)
    eos = getattr(tokenizer, "eos_token", None) or ""
    last_tag, spans = closing if always_prompts and closing else eos, []
    for turn in answers:
        _, start = _agreement(render(anchored[:turn], add_generation_prompt=True), whole)
        body, stop = _agreement(render(anchored[: turn + 1]).rstrip(), whole, start)
        ending, tag = whole[body:stop], _TAG.match(whole, stop)
        if last_tag and last_tag in ending:
            stop = body + ending.index(last_tag) + len(last_tag)
        elif tag and (ends_with_next_role or (tag[1] == closing and closing not in ending)):
            stop = tag.end()
        elif ends_with_next_role and not whole[stop:].strip():  # add the tag that would follow
            role = "tool" if "tool_calls" in anchored[turn] else "user"
            longer = render([*anchored, {**anchored[turn - 1], "role": role}])
            tag = _TAG.match(longer, _agreement(whole[:stop], longer)[1])
            whole = whole[:stop] + (tag[0] if tag else eos)
            stop = len(whole)
        spans.append([len(_ANCHOR.sub("", whole[:at])) for at in (start, stop)])
    text = _ANCHOR.sub("", whole)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).T
    learned = np.any([(ends > start) & (starts < stop) for start, stop in spans], axis=0)
    return np.array(encoded["input_ids"], np.int32), learned


def _habits(render: Any, like: list[Message]) -> tuple[str, bool, bool]:
    """Find how a template ends an answer.

    Return its tag, whether that is the next role's (as in GLM), and whether it ends the text with
    an unrequested prompt.
    """
    form = _parts if isinstance(like[0]["content"], list) else str
    turns = [{"role": r, "content": form(f"\ufdd0{n}\ufdd1")} for n, r in enumerate(_DIALOGUE)]
    text = render(turns)
    tag = _TAG.match(text.partition("\ufdd01\ufdd1")[2])
    always_prompts = text == render(turns, add_generation_prompt=True)
    return tag[1] if tag else "", text.rstrip().endswith("\ufdd1"), always_prompts


def _check_nothing_is_lost(anchored: list[Message], whole: Any) -> None:
    """Raise if the template dropped a role, a call or content that it does not know."""
    for number, message in enumerate(anchored if isinstance(whole, str) else ()):
        content = message.get("tool_calls") or message["content"]
        anchor = _ANCHOR.search(json.dumps(content, ensure_ascii=False, default=str))
        is_thought = str(content).rstrip().endswith("</think>")
        if anchor and anchor[0] not in whole and message["role"] != "system" and not is_thought:
            what = "calls" if "tool_calls" in message else "text"
            raise ValueError(f"it leaves out the {what} of message {number} ({message['role']})")


def _anchored(message: Message, number: int) -> Message:
    """The message with an anchor near the end of its text, and in the name of its last call."""
    message = {**message, "content": _with_anchor(message["content"], 2 * number)}
    if calls := message.get("tool_calls"):
        function = calls[-1].get("function", calls[-1])
        function = {**function, "name": _with_anchor(function["name"], 2 * number + 1)}
        last = {**calls[-1], "function": function} if "function" in calls[-1] else function
        message["tool_calls"] = [*calls[:-1], last]
    return message


def _with_anchor(content: Any, number: int) -> Any:
    if isinstance(content, list) and content and "text" in content[-1]:
        return [*content[:-1], {**content[-1], "text": _with_anchor(content[-1]["text"], number)}]
    if not (isinstance(content, str) and content.strip()):
        return content
    # Templates strip spaces, and look for tags such as </think>.
    end = len(re.sub(r"\s*</\w+>$", "", content.rstrip()))
    return f"{content[:end]}\ufdd0{number}\ufdd1{content[end:]}"


def _agreement(part: str, whole: str, earliest: int = 0) -> tuple[int, int]:
    """The stretch of `whole` after the last anchor that `part` has too, while the two agree."""
    here = there = 0
    for anchor in _ANCHOR.finditer(part):
        if (found := whole.find(anchor[0])) >= 0 and found + len(anchor[0]) > there:
            here, there = anchor.end(), found + len(anchor[0])
    common = os.path.commonprefix([part[here:], whole[there:]])  # noqa: RUF071
    if len(common) < len(part) - here:  # they may part in the middle of a tag
        common = _OPEN_TAG.sub("", common)
    return max(there, earliest), max(there + len(common), earliest)
