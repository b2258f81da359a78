"""The recipes for documents and conversations."""

import gzip
import json
import os
import tempfile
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
        tokens.prepare(TEXTS, tmp_path / "wide", lambda text: [70_000], eos_id=1, dtype="uint16")


def test_compressed_json_lines_are_a_corpus(tmp_path):
    for name, sample in {"text": {"text": "hi"}, "chat": conversation("user", "assistant")}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.json.gz").write_bytes(gzip.compress(json.dumps(sample).encode()))
    tokens.prepare(tmp_path / "text", tmp_path / "a", str.encode, eos_id=1, workers=2)
    chat.prepare(tmp_path / "chat", tmp_path / "b", Letters())
    found = [bytes(sp.open_dataset(tmp_path / name)[0]["input_ids"].tolist()) for name in "ab"]
    assert found == [b"hi\1", b"<u>0.\n<a>1.\n"]


def test_documents_end_with_the_token_of_the_tokenizer(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")

    def prepared(tokenizer, **options):
        tokens.prepare(["a"], folder := tempfile.mkdtemp(dir=tmp_path), tokenizer, **options)
        return sp.open_dataset(folder)[0]["input_ids"].tolist()

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    words.add_special_tokens(["<pad>", "<|endoftext|>"])
    assert prepared(words) == [0, 2] and prepared(words, eos_id=False) == [0]
    assert prepared(str.encode, eos_id=0) == [97, 0]
    words.add_special_tokens(["</s>"])
    for ambiguous in (words, str.encode):
        with pytest.raises(sp.UsageError, match="Pass eos_id="):
            prepared(ambiguous)


@pytest.mark.parametrize("kind", ["megatron", "llm.c", "bare"])
def test_only_the_tokens_of_a_folder_are_read_and_in_their_type(kind, tmp_path):
    ids, options = np.arange(70_000, 70_007, dtype="uint32"), {}
    if kind == "megatron":
        write_megatron(tmp_path / "web.bin", ids.astype("int32"), [3, 4])
        with pytest.raises(sp.DataError, match="int32 with an index"):
            tokens.val(tmp_path, 1, length=3, dtype="uint16")
    elif kind == "llm.c":
        write_llmc(tmp_path / "web.bin", ids)
    else:
        ids.tofile(tmp_path / "web.ds")
        options = {"dtype": "uint32"}
    for name in ("README.md", "meta.pkl", "a.yaml", "x.txt", "web.ds.index", "web.ds.metadata"):
        (tmp_path / name).write_text("12345678")
    (batch,) = tokens.val(tmp_path, 9, length=3, **options)
    assert batch["target"].ravel().tolist() == ids[1:].tolist()
    for samples in (
        sp.list_shards(tmp_path).read_tokens(**options),
        sp.open_dataset(tmp_path, **options),
    ):
        assert (
            np.hstack([next(iter(sample.values())) for sample in samples]).tolist() == ids.tolist()
        )
    (tmp_path / "web.ds.loss").write_text("12345678")
    with pytest.raises(sp.UsageError, match=r"web\.ds\.loss.* different endings"):
        sp.list_shards(tmp_path).read_tokens(**options)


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
    ("roles", "message"), [(["asker", "bot"], "no turn"), (["assistant"], "after its first")]
)
def test_conversations_that_cannot_be_labelled_are_refused(roles, message, tmp_path):
    with pytest.raises(sp.DataError, match=message):
        chat.prepare([conversation(*roles)], tmp_path, Letters())
