"""JSON Lines: files as people save them, fields that differ, bad lines and the index."""

import bz2
import gzip
import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
import zstandard
from PIL import Image
from support.cli import main
from support.internals import set_limits
from support.servers import file_server, s3_options
from support.storage import count_cache_entries

import shardpipes as sp
from shardpipes.testing import check_laws

GOLDEN = Path(__file__).parents[1] / "golden/jsonl-v1"
ROWS = [{"id": n, "text": f"é\u2028\x85\n{n}", "tags": [n] * (n % 3)} for n in range(150)]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
TEXT = b"\n".join(LINES) + b"\n"
BOM = b"\xef\xbb\xbf"
BAD_LINES = [b'{"id": 1', b"[1]", b'{"id": "\xe9"}', b"{} {}", b"[" * 99_999]
both_ways = pytest.mark.parametrize("indexed", [True, False])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / ".cache"))


def read(data, name="a.jsonl", **options):
    Path(name).write_bytes(data)
    return sp.list_shards(name).read_jsonl(**options)


@both_ways
@pytest.mark.parametrize(
    "data",
    [
        TEXT[:-1],
        BOM + TEXT.replace(b"\n", b"\r\n"),
        BOM + b"\n" + b" \n\t\r\n\n ".join(LINES) + b"\n\n",
        b"\n".join(BOM + line for line in LINES) + b"\n" + BOM,
    ],
    ids=["no final newline", "Windows", "blank lines", "joined files"],
)
def test_files_as_people_save_them(data, indexed):
    assert list(read(data, index=indexed)) == ROWS


def test_the_laws_hold_over_several_files():
    for number, part in enumerate([LINES[:7], [], LINES[7:40]]):
        Path(f"{number}.jsonl").write_bytes(b"\n".join(part))
    pipe = sp.list_shards(".").shuffle_shards().read_jsonl(index_field="at")
    assert sorted(pipe, key=lambda row: row["at"]) == [{**r, "at": r["id"]} for r in ROWS[:40]]
    check_laws(pipe.shuffle(10).batch(4))
    assert sp.open_dataset(".", fields=["text"])[9] == {"text": ROWS[9]["text"]}


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.json.gz", gzip.compress),
        ("a.jsonl.bz2", bz2.compress),
        ("a.ndjson.xz", lzma.compress),
        ("a.jsonl.zst", zstandard.compress),
    ],
)
def test_compressed_files_stream(name, pack):
    data = pack(TEXT[:100]) + pack(TEXT[100:])
    assert list(read(data, name, fields=["id"])) == [{"id": row["id"]} for row in ROWS]
    with pytest.raises(sp.UsageError, match="pass index=True"):
        sp.open_dataset(name)
    assert sp.open_dataset(name, index=True)[::-1] == ROWS[::-1]
    with pytest.raises(sp.DataError, match=r"a\.jsonl is compressed"):
        read(data)
    with pytest.raises(sp.DataError, match="cut short"):
        list(read(pack(TEXT)[:-20], name))


def test_a_field_has_one_type_in_every_batch():
    rows = [
        {"float": 1, "long": 2**62 + 1, "huge": 1, "mixed": 0.5, "flag": True, "null": 1, "few": 1},
        {"float": 0.5, "long": 1, "huge": 2**64, "mixed": 2**62 + 1, "flag": False, "null": None},
    ]
    pipe = read("\n".join(map(json.dumps, rows)).encode())
    assert list(pipe) == rows and type(pipe.peek()["float"]) is float
    for batch, row in zip(pipe.batch(1), rows, strict=True):
        types = {name: v.dtype for name, v in batch.items() if isinstance(v, torch.Tensor)}
        assert types == {"float": torch.float64, "long": torch.int64, "flag": torch.bool}
        assert {n: v.item() if n in types else v[0] for n, v in batch.items()} == row
    assert pipe.batch(2).peek()["few"] == [1, None]


def test_unknown_fields_are_named():
    with pytest.raises(sp.UsageError, match="no field 'txt'"):
        read(TEXT, fields=["txt"])
    with pytest.raises(sp.UsageError, match="no field 'txt'"):
        list(read(TEXT, fields=["txt"], index=False))


def test_values_belong_to_their_caller():
    pipe = read(b'{"a": [], "b": []}')
    for _ in range(3):
        row = next(iter(pipe))
        assert row == {"a": [], "b": []}
        row["b"].append(1)


@both_ways
@pytest.mark.parametrize("bad", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_bad_line_is_named(bad, indexed):
    pipe = read(b"\n".join([LINES[0], b"", bad, LINES[1]]), index=indexed)
    for chain in (pipe, pipe.batch(3), pipe.decode(), pipe.map(dict).decode(on_error="skip")):
        with pytest.raises(sp.DataError, match=r"a\.jsonl, line 3 is not one JSON object"):
            list(chain)


@both_ways
def test_bad_lines_follow_on_error(indexed, caplog):
    pipe = read(b"\n".join([b"?", *LINES[:70], b"?", b"?", *LINES[70:], b"{"]), index=indexed)
    assert list(pipe.decode(on_error="skip")) == ROWS
    assert "a.jsonl, line 73 " in caplog.text
    replaced = pipe.shuffle(20).decode(on_error="replace").batch(7)
    ids = [number for batch in replaced for number in batch["id"].tolist()]
    assert len(ids) == 154 and set(ids) == set(range(150))
    if indexed:
        masked = pipe.split_by_rank(mask="valid").decode(on_error="replace").batch(7)
        assert len(masked) == 22 and sum(batch["valid"].sum() for batch in masked) == 150
    with pytest.raises(sp.DataError, match="samples are bad"):
        list(pipe.decode(on_error="skip", max_errors=3))


def test_limits_and_other_kinds_of_file(monkeypatch):
    set_limits(monkeypatch, jsonl_line_bytes=1 << 20)
    for data, message in [
        (TEXT.decode().encode("utf-16"), "UTF-16"),
        (json.dumps(ROWS).encode(), "one JSON array"),
        (b"{}\n?", "line 2 is not"),
        (b"{}\n" + b"x" * (2 << 20), "line 2 is longer than 1 MiB"),
        (json.dumps(dict.fromkeys(range(5000))).encode(), "over 4096 fields"),
    ]:
        with pytest.raises(sp.DataError, match=message):
            read(data)


def test_the_index_is_kept_until_the_file_changes(monkeypatch):
    scans = count_cache_entries(monkeypatch)
    old = read(TEXT)
    assert len(sp.list_shards("a.jsonl").read_jsonl()) == 150 and scans.value == 1
    assert [path.name for path in Path().glob("a*")] == ["a.jsonl"]
    shutil.rmtree(".cache")
    assert list(old) == ROWS
    state, new = old.checkpoint(0, 1), read(b"\n".join(LINES[::-1]) + b"\n")
    assert list(new) == ROWS[::-1]
    with pytest.raises(sp.DataError, match="has changed"):
        list(old)
    with pytest.raises(sp.UsageError, match="other data"):
        new.restore(state)


def test_a_bucket_is_scanned_once_and_never_written():
    Path("www/bucket").mkdir(parents=True)
    with file_server(Path("www").absolute()) as server:
        for data, rows in [(TEXT, ROWS), (b"\n".join(LINES[::-1]) + b"\n", ROWS[::-1])]:
            Path("www/bucket/a.jsonl").write_bytes(data)
            for _ in range(2):
                shards = sp.list_shards("s3://bucket", storage_options=s3_options(server.url))
                assert list(shards.read_jsonl()) == rows
    assert server.fetched(".jsonl") == 2 * len(TEXT)
    assert {request.method for request in server.log} <= {"GET", "HEAD"}


def test_the_golden_index():
    [shard], stored = sp.list_shards(GOLDEN / "rows.jsonl"), (GOLDEN / "index").read_bytes()
    sp.list_shards(shard).read_jsonl()
    [kept] = Path(".cache").rglob("*.made")
    assert kept.read_bytes()[:-24] == stored  # the cache adds a checksum and a trailer
    rows = list(sp.list_shards(shard).read_jsonl().decode(on_error="skip"))
    assert [(row["id"], row["score"]) for row in rows] == [(1, 1), (2**53 + 1, 0.5), (3, 2)]


def test_commands_take_a_file_for_a_list_unless_told(capsys):
    Path("a.jsonl").write_bytes(TEXT)
    assert main(["convert", "a.jsonl", "out"])
    assert "--rows" in capsys.readouterr().err
    Path("b.jsonl.gz").write_bytes(gzip.compress(TEXT))
    for source in (["a.jsonl", "--rows"], ["b.jsonl.gz"]):
        assert not main(["info", *source])
        assert not main(["convert", "--fields=id,text", *source, f"{source[0]}-out"])
        assert sp.open_dataset(f"{source[0]}-out")[149] == {"id": 149, "text": ROWS[149]["text"]}

    Path("pets/cat").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save("pets/cat/1.png")
    Path("pets/metadata.jsonl").write_text('{"file_name": "cat/1.png"}')
    for number, source in enumerate(["pets", "pets/metadata.jsonl"]):
        assert not main(["convert", source, f"images{number}"])
        assert "image" in sp.open_dataset(f"images{number}")[0]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[\n{"a": 1},\n{"a": 2}\n]', "one JSON array"),
        ('[{"a": 1}, {"a": 2}]', "one JSON array"),
        ('{"a": 1}\r{"a": 2}\r', "CR alone"),
    ],
)
def test_other_layouts_are_refused_whole(tmp_path, index, text, cause):
    (path := tmp_path / "a.jsonl").write_text(text, newline="")
    shards = sp.list_shards(path, cache_dir=tmp_path / "cache")
    with pytest.raises(sp.DataError, match=rf"a\.jsonl .*{cause}"):
        list(shards.read_jsonl(index=index).decode(on_error="skip"))


def test_commands_name_a_bad_line_or_leave_it_out(capsys):
    Path("a.jsonl").write_text('{"id": 0\n{"id": 1}\n{"id": 2}\n')
    assert main(["verify", "a.jsonl"]) == 1
    assert "line 1" in capsys.readouterr().out
    assert main(["convert", "a.jsonl", "out", "--rows"]) == 1
    assert "--skip-bad" in capsys.readouterr().err
    assert not main(["convert", "a.jsonl", "out", "--rows", "--skip-bad"])
    assert list(sp.open_dataset("out")) == [{"id": 1}, {"id": 2}]


PLANNED = {
    "where": lambda rows: rows.where(lambda c: c["label"] == 1, fields=["label"]),
    "balance": lambda rows: rows.balance("label"),
    "random_split": lambda rows: rows.random_split([0.5, 0.5], stratify="label")[0],
    "bucket": lambda rows: rows.bucket("input_ids", max_tokens=8),
    "pack": lambda rows: rows.pack(4),
}


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("stage", PLANNED)
def test_stages_that_plan_from_a_column_leave_out_bad_lines(tmp_path, caplog, stage, on_error):
    good = [json.dumps({"label": n % 2, "input_ids": [n, n]}) for n in range(20)]
    (tmp_path / "good.jsonl").write_text("\n".join(good))
    (tmp_path / "bad.jsonl").write_text("\n".join([*good[:3], good[3][:12], *good[3:]]))

    def build(name, **options):
        rows = sp.list_shards(tmp_path / name).split_by_rank().read_jsonl()
        return PLANNED[stage](rows.decode(on_error=on_error, **options))

    pipe = build("bad.jsonl")
    assert "1 of 21 samples are bad" in caplog.text and "bad.jsonl, sample 3" in caplog.text
    found, expected = (sorted(map(str, each)) for each in (pipe, build("good.jsonl")))
    assert len(found) == len(pipe) and found == expected
    with pytest.raises(sp.DataError, match="raise max_errors="):
        build("bad.jsonl", max_errors=0)
