"""The chat recipe with real templates, and with conversations as people store them."""

import json
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import shardpipes as sp
from shardpipes.recipes import chat

pytestmark = [pytest.mark.frameworks, pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")]

TRL = Path(find_spec("trl").origin).with_name("chat_templates") if find_spec("trl") else Path("-")
TOOL = {"name": "weather", "description": "", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def prepared(tmp_path):
    """For each sample, its whole text and the stretches that have labels."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    (bpe := ByteLevelBPETokenizer()).train_from_iterator([], special_tokens=["<s>", "</s>"])

    def run(source, name):
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=bpe._tokenizer,
            chat_template=(TRL / f"{name}.jinja").read_text(),
            bos_token="<s>",
            eos_token="</s>",
        )
        chat.prepare(source, folder := tempfile.mkdtemp(dir=tmp_path), tokenizer, workers=0)
        for sample in sp.open_dataset(folder):
            parts = np.split(sample["labels"], np.flatnonzero(np.diff(sample["labels"] < 0)) + 1)
            learned = [tokenizer.decode(part).rstrip() for part in parts if part[0] >= 0]
            yield tokenizer.decode(sample["input_ids"]), learned

    return lambda *arguments: list(run(*arguments))


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def calling(**arguments):
    question, call, _, answer = turns("One?", "", "", "Wet")
    function = {"name": "weather", "arguments": arguments}
    call["tool_calls"] = [{"type": "function", "id": "123456789", "function": function}]
    result = {"role": "tool", "content": "Rain", "name": "weather", "tool_call_id": "123456789"}
    return {"messages": [question, call, result, answer], "tools": [{"function": TOOL}]}


@pytest.mark.parametrize("name", sorted(path.stem for path in TRL.glob("*.jinja")))
def test_each_answer_is_learned_with_its_stop_token(name, prepared):
    samples = [{"messages": turns("One?", "Yes!", "Two?", "No!")}]
    ((text, learned),) = prepared(samples, name)
    assert [re.findall(r"\w+[?!]", part) for part in learned] == [["Yes!"], ["No!"]]
    stops = [part.partition("!")[2].strip() for part in learned]
    assert all(re.fullmatch(r"(<[^<>]+>\s*){1,2}", stop) for stop in stops), stops
    if (TRL / f"{name}_training.jinja").exists():  # TRL's authors have marked the turns of these
        ((their_text, marked),) = prepared(samples, f"{name}_training")
        theirs = [part.partition("!")[2].strip() for part in marked]
        assert stops[0] == theirs[0] and (stops[1] == theirs[1] or text != their_text)


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("qwen3", "</tool_call><|im_end|>"),
        ("glm4moe", "</tool_call><|observation|>"),
        ("gptoss", "<|call|>"),
        ("llama3_1", "<|eot_id|>"),
        ("olmo3_instruct", "</function_calls><|im_end|>"),
        ("deepseekv3", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ],
)
def test_a_call_is_learned_and_its_result_is_not(name, stop, prepared):
    whole = calling(town="Oslo")
    unanswered = {**whole, "messages": whole["messages"][:2]}
    (_, (call, answer)), (_, (last,)) = prepared([whole, unanswered], name)
    assert "Oslo" in call and call.endswith(stop) and "Rain" not in call + answer
    assert "Oslo" in last and (last.endswith(stop) or name == "olmo3_instruct")


def test_a_template_that_drops_a_call_is_refused(prepared):
    with pytest.raises(sp.DataError, match="leaves out the calls of message 1"):
        prepared([calling(town="Oslo")], "smollm2")


def test_calls_from_parquet_keep_their_own_arguments(prepared, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    samples = [calling(town="Oslo"), calling(days=2)]
    pq.write_table(
        pa.Table.from_pylist([{"messages": s["messages"]} for s in samples]),
        path := tmp_path / "a.parquet",
    )
    listed = [{"messages": sample["messages"]} for sample in samples]
    assert prepared(path, "qwen2_5") == prepared(listed, "qwen2_5")
    assert '{"town": null}' in prepared([calling(town=None)], "qwen2_5")[0][0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen2_5_training"])
def test_other_forms_of_a_conversation(name, prepared):
    one, two = turns("One?", "Yes"), turns("Two?", "No")
    call = json.dumps({"name": "weather", "arguments": {"town": "Oslo"}})
    said = {"human": "One?", "function_call": call, "observation": "Rain", "gpt": "Wet"}
    shared = [{"from": who, "value": text} for who, text in said.items()]
    pairs = [
        (
            {"conversations": shared, "tools": json.dumps([{"function": TOOL}])},
            calling(town="Oslo"),
        ),
        ({"prompt": "One?", "completion": "Yes"}, {"messages": one}),
        (
            {"prompt": [*one, two[0]], "completion": two[1:]},
            {"messages": [one[0], {**one[1], "weight": 0}, *two]},
        ),
    ]
    others, plain = (prepared(list(samples), name) for samples in zip(*pairs, strict=True))
    assert others == plain and others[2][1] == ["No<|im_end|>"]
    for sample, message in [({"text": "?"}, "field="), ({"messages": [{}]}, "role and content")]:
        with pytest.raises(sp.DataError, match=message):
            prepared([sample], name)
