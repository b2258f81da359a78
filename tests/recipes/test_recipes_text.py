"""The recipes for documents and conversations."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.recipes import on_ranks
from support.tokens import pieces_of, write_llmc, write_megatron

import shardpipes as sp
from shardpipes.recipes import chat, tokens

GOLDEN = Path(__file__).parents[1] / "golden" / "recipe-tokens-v1.json"
TEXTS = [f"text {n} " * (n % 4 + 1) for n in range(40)]


def texts_of(batch):
    rows = sp.from_iterable([batch]).unbatch()
    return sorted(bytes(ids) for ids, _ in pieces_of(row for row in rows if row.get("valid", True)))


def with_process(text):
    return [os.getpid(), *text.encode()]


@pytest.mark.parametrize("source", ["texts", "stream", "files"])
def test_text_is_tokenized_on_the_workers(source, tmp_path):
    sp.write_paged([{"text": text, "id": 0} for text in TEXTS], tmp_path / "text")
    source = {"texts": TEXTS, "stream": dict.fromkeys(TEXTS).keys(), "files": tmp_path / "text"}[
        source
    ]
    tokens.prepare(source, tmp_path / "ids", with_process, eos_id=1, workers=2)
    documents = [sample["input_ids"].tolist() for sample in sp.open_dataset(tmp_path / "ids")]
    assert [bytes(ids[1:]) for ids in documents] == [text.encode() + b"\1" for text in TEXTS]
    assert os.getpid() not in {ids[0] for ids in documents}


def test_documents_of_every_kind_are_packed(tmp_path, monkeypatch):
    expected = sorted(text.encode() + b"\1" for text in TEXTS)
    ids = np.frombuffer(b"".join(expected), "u1").astype("uint16")
    tokens.prepare(TEXTS, tmp_path / "paged", str.encode, eos_id=1, dtype="uint16")
    write_megatron(tmp_path / "a.bin", ids, list(map(len, expected)))
    write_llmc(tmp_path / "b.bin", ids)
    for name, marks in {"paged": {}, "a.bin": {}, "b.bin": {"eos_id": 1}}.items():
        options = {"length": 64, "pack": "best_fit", **marks}
        assert (
            texts_of(on_ranks(monkeypatch, 3, tokens.val(tmp_path / name, 2, **options)))
            == expected
        )
        assert (
            texts_of(on_ranks(monkeypatch, 1, tokens.train(tmp_path / name, 1, **options)))
            == expected
        )
    with pytest.raises(sp.UsageError, match="pack="):
        tokens.train(tmp_path / "paged", 1)
    with pytest.raises(sp.DataError, match="70000 does not fit uint16"):
        tokens.prepare(TEXTS, tmp_path / "wide", lambda text: [70_000], dtype="uint16")


def test_a_schedule_changes_at_the_same_step_on_all_ranks(tmp_path, monkeypatch):
    np.save(tmp_path / "0.npy", np.zeros(100, int))
    np.save(tmp_path / "1.npy", np.ones(100, int))
    schedule = {0: [1, 0], 12: [0, 1]}
    pipe = tokens.train(sorted(tmp_path.iterdir()), 2, length=4, weights=schedule, sequences=20)
    assert on_ranks(monkeypatch, 2, pipe)["input"][:, 0].tolist() == ([0] * 6 + [1] * 4) * 2


def test_checkpoints_of_the_first_release_go_on(tmp_path):
    np.arange(200, dtype="uint16").tofile(tmp_path / "a.bin")
    np.arange(500, 600, dtype="uint16").tofile(tmp_path / "b.bin")
    corpora, options = sorted(tmp_path.iterdir()), {"length": 8, "dtype": "uint16"}
    pipes = [tokens.train(corpora, 2, weights=[2, 1], **options), tokens.val(corpora, 2, **options)]
    for pipe, saved in zip(pipes, json.loads(GOLDEN.read_text()), strict=True):
        pipe.restore(saved["checkpoint"])
        assert [batch["input"][:, 0].tolist() for batch in pipe] == saved["rest"]


class Letters:
    """As much of a tokenizer as `chat` uses. The frameworks' tests have a real one."""

    def get_chat_template(self, tools):
        return ""

    def apply_chat_template(self, messages, tools, tokenize, add_generation_prompt=False):
        turns = [f"<{message['role'][0]}>{message['content']}.\n" for message in messages]
        return "".join(turns) + "<a>" * add_generation_prompt

    def __call__(self, text, **options):
        spans = [(n, n + 1) for n in range(len(text))]
        return {"input_ids": list(text.encode()), "offset_mapping": spans}


def conversation(*roles):
    return {"messages": [{"role": role, "content": f"{n}"} for n, role in enumerate(roles)]}


def test_only_the_assistant_has_labels(tmp_path, monkeypatch):
    samples = [conversation("system", *["user", "assistant"] * n) for n in (1, 2, 1, 3)]
    chat.prepare(samples, tmp_path, Letters())
    for recipe, ranks in (chat.train, 1), (chat.val, 2):
        batch = on_ranks(monkeypatch, ranks, recipe(tmp_path, 1, length=48))
        rows = [row for row in sp.from_iterable([batch]).unbatch() if row.get("valid", True)]
        learned = [bytes(n for n in labels if n >= 0) for _, labels in pieces_of(rows)]
        assert sorted(learned) == [b"2.", b"2.", b"2.4.", b"2.4.6."]


@pytest.mark.parametrize(
    ("roles", "message"), [(["human", "gpt"], "no turn"), (["assistant"], "system message")]
)
def test_conversations_that_cannot_be_labelled_are_refused(roles, message, tmp_path):
    with pytest.raises(sp.DataError, match=message):
        chat.prepare([conversation(*roles)], tmp_path, Letters())
