"""Packing documents into rows."""

import json
import pickle
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from support.chains import run
from support.internals import set_limits
from support.servers import file_server
from support.tokens import documents_of, pieces_of, write_megatron

import shardpipes as sp
from shardpipes.testing import check_laws

GOLDEN = Path(__file__).parents[1] / "golden" / "pack-v1.json"
FIELDS = ["input_ids", "position_ids", "labels"]
MODES = ["best_fit", "concat"]


def split_mix(count, seed):
    x = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in np.array([(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], np.uint64):
        x = (x ^ x >> shift) * factor
    return x ^ x >> np.uint64(31)


def some_lengths(count, longest):
    """Mostly short ones, and the same with any numpy."""
    a, b = (split_mix(count, key) % np.uint64(longest) for key in (1, 2))
    return (1 + a * b // np.uint64(longest)).astype(int)


def listed(lengths):
    return sp.from_iterable([{"input_ids": ids} for ids in documents_of(lengths)])


def stored(folder, lengths):
    tokens = np.arange(1, sum(lengths) + 1, dtype="int32")
    path = write_megatron(folder / "a.bin", tokens, lengths)
    return sp.list_shards(path, cache_dir=folder / "cache")


def tokens_of(rows):
    return sorted(token for ids, _ in pieces_of(rows) for token in ids)


@pytest.fixture
def in_small_parts(monkeypatch):
    set_limits(monkeypatch, pack_section=70, pack_uncached=10, pack_group_rows=4)


@pytest.mark.usefixtures("in_small_parts")
@pytest.mark.parametrize("length", [1, 7, 32, 40_000])
@pytest.mark.parametrize("mode", MODES)
def test_every_token_once(mode, length, tmp_path):
    lengths = some_lengths(200, 12 if length == 1 else 50)
    pipe = stored(tmp_path, lengths).read_tokens().pack(length, mode=mode)
    rows, documents = list(pipe), [ids.tolist() for ids in documents_of(lengths)]
    pieces = [ids for ids, _ in pieces_of(rows)]
    assert len(rows) == len(pipe)
    assert all(labels[1:] == ids[1:] for ids, labels in pieces_of(rows))
    if mode == "best_fit":
        cut = [ids[at : at + length] for ids in documents for at in range(0, len(ids), length)]
        assert sorted(pieces) == cut
    else:
        assert [token for ids in pieces for token in ids] == list(range(1, sum(lengths) + 1))
        assert {ids[0] for ids in pieces} >= {ids[0] for ids in documents}
        assert len(rows) == -(-sum(lengths) // length) or length > sum(lengths)


@pytest.mark.parametrize("in_runs", [False, True])
@pytest.mark.parametrize("length", [64, 50_000])
def test_each_group_is_packed_as_a_plain_loop_does(length, in_runs, monkeypatch):
    set_limits(monkeypatch, pack_few_pieces=0 if in_runs else 300, pack_group_rows=12)
    sizes = some_lengths(300, length)
    documents = [{"input_ids": np.ones(size, "i4"), "n": n} for n, size in enumerate(sizes)]
    found = [list(row["n"]) for row in sp.from_iterable(documents).pack(length, keep="n")]
    # A group starts where no row has documents on both sides.
    firsts = [n for n in range(301) if not any(min(row) < n <= max(row) for row in found)]
    assert 4 <= len(firsts) <= 8
    expected = []
    for first, stop in pairwise(firsts):
        rows, row = [], None
        for piece in sorted(range(first, stop), key=lambda n: -int(sizes[n])):
            fits = [row for row in rows if sizes[row].sum() + sizes[piece] <= length]
            if not fits:
                rows.append(row := [])
            elif not (in_runs and row in fits):
                row = max(fits, key=lambda row: sizes[row].sum())
            row.append(piece)
        expected += sorted(rows)
    assert found == expected


@pytest.mark.parametrize("longest", [100, 4000])
def test_best_fit_fills_its_rows(longest, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path))
    lengths = some_lengths(50_000, longest)
    tokens = np.ones(longest, "i4")
    rows = len(sp.from_iterable([{"input_ids": tokens[:n]} for n in lengths]).pack(2048))
    assert lengths.sum() / (rows * 2048) > 0.995


@pytest.mark.parametrize("mode", MODES)
def test_the_rows_never_change(mode, tmp_path):
    """Checkpoints hold positions. These lengths span two sections and many groups."""
    pipe = stored(tmp_path, some_lengths(135_000, 40)).shuffle_shards().read_tokens()
    pipe = pipe.pack(32, mode=mode)
    found = {"rows": len(pipe), "checkpoint": pipe.state_dict()["data"], "keys": []}
    for step in range(0, len(pipe), len(pipe) // 12):
        pipe.resume(0, step)
        text = "\0".join(map(str, next(iter(pipe))["input_ids"].tolist()))
        found["keys"].append(xxhash.xxh3_64_hexdigest(text.encode()))
    assert found == json.loads(GOLDEN.read_text())[mode]


@pytest.mark.parametrize("mode", MODES)
def test_long_documents_are_cut_or_dropped_only_if_asked(mode):
    def packed(overflow):
        return listed([2, 9, 4]).pack(4, mode=mode, overflow=overflow)

    assert tokens_of(packed("truncate")) == [1, 2, 3, 4, 5, 6, 12, 13, 14, 15]
    assert tokens_of(packed("drop")) == [1, 2, 12, 13, 14, 15]
    reports = [packed(overflow).batch(2).check() for overflow in ("split", "drop")]
    assert [(r.samples, r.repeated, r.dropped) for r in reports] == [(3, 0, 0), (3, 0, 1)]
    assert len(listed([9]).pack(4, mode=mode, overflow="drop")) == 0
    assert list(sp.from_iterable([]).pack(4, mode=mode)) == []


@pytest.mark.parametrize("paged", [False, True])
def test_own_labels_are_carried(paged, tmp_path):
    samples = [
        {"ids": ids, "labels": np.where(ids % 3, ids + 100, -100)}
        for ids in documents_of([3, 9, 2])
    ]
    del samples[2]["labels"]
    pipe = sp.from_iterable(samples)
    if paged:
        sp.write_paged(samples, tmp_path, types={"labels": "ragged?"})
        pipe = sp.list_shards(tmp_path).read_paged()
    assert sorted(pieces_of(pipe.pack(6, field="ids", overflow="split"))) == [
        ([1, 2, 3], [-100, 102, -100]),
        ([4, 5, 6, 7, 8, 9], [-100, 105, -100, 107, 108, -100]),
        ([10, 11, 12], [-100, 111, -100]),
        ([13, 14], [-100, 14]),
    ]


def test_batches_are_rows_of_int64_and_flatten():
    pipe = listed([3, 2, 4]).pack(6, pad_id=77)
    (batch,) = pipe.batch(2)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 77, 77, 77], [6, 7, 8, 9, 4, 5]]
    assert {(value.dtype, value.shape) for value in map(batch.get, FIELDS)} == {
        (torch.int64, (2, 6))
    }
    flat = sp.flatten_packed(batch)
    assert flat["cu_seq_lens_q"].tolist() == flat["cu_seq_lens_k"].tolist() == [0, 3, 6, 10, 12]
    assert (flat["cu_seq_lens_q"].dtype, flat["max_length_k"]) == (torch.int32, 4)
    assert flat["labels"].tolist() == [batch["labels"].ravel().tolist()]
    with pytest.raises(sp.UsageError, match="after pack"):
        pipe.map(sp.flatten_packed).peek()


@pytest.mark.filterwarnings("error")
def test_empty_documents_and_other_fields_are_left_out(tmp_path, caplog):
    assert listed([0, 3, 0]).pack(4).check().dropped == 2
    assert "2 document(s) without a token" in caplog.text
    assert list(stored(tmp_path, [3]).read_tokens(index_field="at").pack(4).peek()) == FIELDS
    assert list(sp.from_iterable([{"input_ids": [1], "id": "a"}]).pack(4).peek()) == FIELDS


BATCHERS = {
    "batch": lambda rows: rows.batch(2),
    "workers": lambda rows: rows.batch(2).loader(1),
    "mapped": lambda rows: rows.map(dict).filter(bool).batch(2),
    "joined": lambda rows: sp.concat([rows.select([0]), rows.select([1])]).batch(2),
    "again": lambda rows: rows.batch(2).unbatch().batch(2, collate=sp.Pad()),
    "DataLoader": lambda rows: torch.utils.data.DataLoader(rows, batch_size=2),
}


@pytest.mark.parametrize("how", BATCHERS)
def test_every_batch_says_where_its_documents_are(how):
    (batch,) = BATCHERS[how](listed([3, 2, 4]).pack(6))
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 3, 6, 10, 12]
    assert batch["max_length_q"].item() == batch["max_length_k"].item() == 4
    assert not batch["use_cache"] and "attention_mask" not in batch


def as_pipe(samples, form, folder):
    if form == "list":
        return sp.from_iterable(samples)
    if form == "jsonl":
        (folder / "a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in samples))
        return sp.list_shards(folder / "a.jsonl").read_jsonl()
    pq = pytest.importorskip("pyarrow.parquet")
    pq.write_table(pytest.importorskip("pyarrow").Table.from_pylist(samples), folder / "a.parquet")
    return sp.list_shards(folder / "a.parquet").read_parquet()


FORMS = ["list", "jsonl", "parquet"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_loss_masks_are_honoured(mask, form, tmp_path):
    samples = [
        {"input_ids": [5, 6, 7, 8, 9], mask: [0, 0, 1, 1, 1], "attention_mask": [1] * 4 + [0]}
    ]
    labels = as_pipe(samples, form, tmp_path).pack(6).peek()["labels"]
    assert labels.tolist() == [-100, -100, 7, 8, -100, -100]


def test_an_unknown_mask_is_refused_unless_it_is_kept():
    samples = sp.from_iterable([{"input_ids": [1, 2], "prompt_mask": [1, 0]}])
    with pytest.raises(sp.UsageError, match="'prompt_mask' masks"):
        samples.pack(3).peek()
    assert samples.pack(3, keep="prompt_mask").peek()["prompt_mask"].tolist() == [1, 0, 0]


def conversations(*sizes):
    """Each has a question and an answer of these sizes."""
    documents = documents_of([sum(pair) for pair in sizes])
    return [
        {"input_ids": ids.tolist(), "labels": [-100] * asked + ids[asked:].tolist()}
        for ids, (asked, _) in zip(documents, sizes, strict=True)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_no_answer_loses_its_question_and_no_row_lacks_labels(form, tmp_path, caplog):
    samples = as_pipe(conversations((9, 2), (2, 5), (4, 1), (2, 1)), form, tmp_path)
    assert [ids for ids, _ in pieces_of(samples.pack(4))] == [[12, 13, 14, 15], [24, 25, 26]]
    assert "truncates 3 document(s) to 4 tokens; 2 keep no label" in caplog.text
    assert samples.pack(4).check().dropped == 2
    rows = list(samples.pack(4, overflow="split"))
    assert all(row["labels"].max() > 0 for row in rows)
    assert sorted(n for row in rows for n in row["labels"] if n > 0) == [10, 11, 14, 15, 17, 18, 26]
    with pytest.raises(sp.UsageError, match="longer rows"):
        samples.select([0]).pack(4)


def test_long_documents_without_questions_are_split():
    rows = sp.from_iterable(conversations((1, 8))).pack(4)
    assert tokens_of(rows) == list(range(1, 10))


@pytest.mark.parametrize("form", FORMS)
def test_kept_fields_follow_their_documents(form, tmp_path):
    samples = [
        {"input_ids": ids.tolist(), "weight": (ids / 2).tolist(), "id": n, "tags": ["a"] * n}
        for n, ids in enumerate(documents_of([2, 6, 1]))
    ]
    rows = as_pipe(samples, form, tmp_path).pack(4, keep=["id", "weight", "tags"])
    for pipe in (rows.batch(3), rows.map(dict).batch(3), rows.loader(batch_size=3)):
        (batch,) = pipe
        assert batch["input_ids"].tolist() == [[1, 2, 7, 8], [3, 4, 5, 6], [9, 0, 0, 0]]
        assert batch["weight"].tolist() == (batch["input_ids"] / 2).tolist()
        assert batch["id"] == [[0, 1], [1], [2]]
        assert batch["tags"] == [[[], ["a"]], [["a"]], [["a", "a"]]]
    flat = sp.flatten_packed(batch)
    assert flat["id"] == [[0, 1, 1, 2]] and flat["weight"].shape == (1, 12)


def with_tokens(sample):
    return {**sample, "input_ids": [7] * 2 * len(sample["images"])}


def test_a_stored_length_lets_a_map_make_the_tokens():
    samples = sp.from_iterable([{"images": [b"%d" % n] * n, "size": 2 * n} for n in (1, 3, 2)])
    for lengths in ("size", [2, 6, 4]):
        rows = samples.map(with_tokens).pack(6, keep=["images"], lengths=lengths)
        assert [row["images"] for row in rows] == [[[b"3"] * 3], [[b"2"] * 2, [b"1"]]]
    with pytest.raises(sp.DataError, match=r"item 1: .* planned for 5 tokens, but found 6"):
        list(samples.map(with_tokens).pack(6, lengths=[2, 5, 4]))
    with pytest.raises(sp.DataError, match="item 1 must be cut"):
        list(samples.map(with_tokens).pack(4, keep=["images"], lengths="size"))


@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("mode", MODES)
def test_shifted_labels_are_the_next_tokens(mode, multiple):
    lengths = some_lengths(40, 30)
    rows = listed(lengths).pack(12, mode=mode, shift=True, multiple=multiple)
    (batch,) = rows.batch(1000)
    ids, labels = batch["input_ids"].ravel().numpy(), batch["labels"].ravel().numpy()
    assert sorted(ids[ids > 0]) == list(range(1, sum(lengths) + 1))
    assert (labels == np.where(np.isin(ids, [0, *np.cumsum(lengths)]), -100, ids + 1)).all()
    assert not (batch["cu_seq_lens_q"] % multiple).any()
    check_laws(rows.shuffle(9).batch(3))


def test_a_document_is_padded_to_a_multiple():
    row = listed([3, 1]).pack(8, multiple=2, pad_id=9).peek()
    assert [row[name].tolist() for name in FIELDS] == [
        [1, 2, 3, 9, 4, 9, 9, 9],
        [0, 1, 2, 3, 0, 1, 0, 1],
        [-100, 2, 3, -100, -100, -100, -100, -100],
    ]


def test_a_long_document_is_parsed_once_for_all_its_pieces():
    parsed = []

    def parse(sample):
        parsed.append(sample["id"])
        return {"input_ids": range(40)}

    samples = sp.from_iterable([{"id": 0}, {"id": 1}]).map(parse)
    rows = samples.pack(4, lengths=[40, 40]).shuffle(20).batch(2)
    parsed.clear()
    assert len(list(rows)) == 10 and sorted(parsed) == [0, 1]


def test_bad_input_is_refused(tmp_path):
    np.arange(9, dtype="uint16").tofile(tmp_path / "flat.bin")
    for build, message in [
        (lambda: sp.list_shards(tmp_path / "flat.bin").read_tokens("uint16").pack(4), "eos_id="),
        (lambda: listed([3]).pack(0), "at least 1"),
        (lambda: listed([3]).pack(1 << 30), "at most"),
        (lambda: listed([3]).pack(4, multiple=3), "multiple of 3"),
        (lambda: listed([3]).pack(4, keep=["labels"]), "itself"),
        (lambda: listed([3]).pack(4, lengths=[0.5]), "one count"),
        (lambda: stored(tmp_path, [3]).read_tokens().pack(4, keep=["id"]), "keep names 'id'"),
        (lambda: listed([3]).pack(4, mode="bfd"), "best_fit"),
        (lambda: listed([3]).pack(4, field="ids"), "'ids'"),
        (lambda: listed([3]).shuffle(2).pack(4), r"pack\(\) first"),
        (lambda: listed([3]).map(dict).pack(4), "cache"),
    ]:
        with pytest.raises(sp.UsageError, match=message):
            build()
    for sample in [{"input_ids": [1.5]}, {"input_ids": "ab"}, {"input_ids": [1, 2], "labels": [1]}]:
        with pytest.raises(sp.DataError, match=r"item 0: pack\(\) needs"):
            sp.from_iterable([sample]).pack(4).peek()


@pytest.mark.parametrize("mode", MODES)
def test_the_laws_hold(mode, tmp_path):
    shards = stored(tmp_path, some_lengths(60, 40))
    check_laws(shards.shuffle_shards().read_tokens().pack(24, mode=mode).shuffle(9).batch(3))


def test_ranks_share_the_tokens_also_after_a_restore_on_more(tmp_path):
    lengths = some_lengths(90, 40)
    shards = stored(tmp_path, lengths).shuffle_shards()

    def share(rank, world, length=24):
        split = shards.split_by_rank(remainder="keep", rank=rank, world_size=world)
        return split.read_tokens().pack(length).shuffle(8)

    rows = [row for rank in range(2) for row in list(share(rank, 2))[:5]]
    state = share(0, 2).checkpoint(0, 5)
    for rank in range(3):
        (pipe := share(rank, 3)).restore(state)
        rows += pipe
    assert tokens_of(rows) == list(range(1, sum(lengths) + 1))
    with pytest.raises(sp.UsageError, match=r"pack\(24\) where this has pack\(25\)"):
        share(0, 2, 25).restore(state)


@pytest.mark.usefixtures("in_small_parts")
def test_processes_share_one_plan_and_outlast_its_eviction(tmp_path, monkeypatch):
    shards = stored(tmp_path, some_lengths(3000, 20))
    pipe = shards.read_tokens().pack(256)
    expected, pickled = run(pipe), pickle.dumps(pipe)
    assert len(pickled) < 3000 * 8
    with monkeypatch.context() as patch:
        set_limits(patch, pack_few_pieces=0)  # a plan that was made anew would have other rows
        anew = sp.list_shards(tmp_path / "a.bin", cache_dir=tmp_path / "other cache")
        assert run(anew.read_tokens().pack(256)) != expected
        assert run(pickle.loads(pickled)) == run(shards.read_tokens().pack(256)) == expected
    shutil.rmtree(tmp_path / "cache")
    assert run(pickle.loads(pickled)) == run(pipe) == expected


def test_check_tells_how_rows_are_mixed(tmp_path, monkeypatch):
    set_limits(monkeypatch, pack_group_rows=8)
    rows = stored(tmp_path, some_lengths(6000, 16)).shuffle_shards().read_tokens().pack(32)
    assert rows.shuffle(500).batch(8).check().problems == []
    assert "poorly mixed" in rows.batch(8).check().problems[0]


def test_a_rank_fetches_little_more_than_its_share(tmp_path, monkeypatch):
    set_limits(monkeypatch, pack_group_rows=32)
    local = stored(tmp_path, some_lengths(12_000, 4000))

    def share(shards):
        split = shards.shuffle_shards().split_by_rank(rank=1, world_size=8)
        return [batch["input_ids"] for batch in split.read_tokens().pack(4096).batch(8)]

    with file_server(tmp_path) as server:
        fetched = share(sp.list_shards(f"{server.url}/a.bin", cache_dir=tmp_path / "cache"))
        assert server.fetched(".bin") < 2 * local.peek().size / 8
    assert torch.equal(torch.cat(fetched), torch.cat(share(local)))
