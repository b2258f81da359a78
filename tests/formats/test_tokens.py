"""Megatron's, llm.c's and headerless token files."""

import pickle

import numpy as np
import pytest
from support.cli import main
from support.internals import set_limits
from support.tokens import documents_of, write_llmc, write_megatron

import shardpipes as sp
from shardpipes.testing import check_laws

LENGTHS = [3, 0, 5, 1, 4, 2]


def ids(pipe):
    return [np.asarray(sample["input_ids"]).tolist() for sample in pipe]


def read(source, *args, **options):
    return sp.list_shards(source).read_tokens(*args, **options)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "int64"])
@pytest.mark.parametrize(
    ("bounds", "modes", "lengths"),
    [
        (None, False, LENGTHS),
        ([0, 0, 3, 3, 4, 6, 6], True, [0, 8, 0, 1, 6, 0]),
        ([0], False, LENGTHS),
    ],
    ids=["plain", "sentences", "never ended"],
)
def test_megatron_gives_documents(dtype, bounds, modes, lengths, tmp_path):
    write_megatron(tmp_path / "a.bin", np.arange(1, 16, dtype=dtype), LENGTHS, bounds, modes)
    write_megatron(tmp_path / "b.bin", np.empty(0, dtype), [])
    write_megatron(tmp_path / "c.bin", np.array([99], dtype), [1])
    expected = [*(document.tolist() for document in documents_of(lengths)), [99]]
    assert ids(read(tmp_path)) == ids(sp.open_dataset(tmp_path)) == expected
    first = read(tmp_path).peek()["input_ids"]
    assert first.dtype == dtype and first.flags.writeable


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_flat_files_give_tokens_without_their_headers(dtype, tmp_path):
    a, b, c = documents_of([5, 4, 4], dtype)
    write_llmc(tmp_path / "a.bin", a)
    np.save(tmp_path / "b.npy", b)
    c.tofile(tmp_path / "c.npy")  # as OLMo names its headerless files
    assert ids(read(tmp_path / "a.bin")) == ids(sp.open_dataset(tmp_path / "a.bin")) == [*a]
    assert ids(read(tmp_path / "b.npy")) == [*b]
    windows = read(tmp_path, dtype, window=sp.Window(5, stride=4)).batch(3)
    assert ids(windows) == [[[1, 2, 3, 4, 5], [5, 6, 7, 8, 9], [9, 10, 11, 12, 13]]]


def test_a_token_marks_documents(tmp_path, monkeypatch):
    set_limits(monkeypatch, token_scan_bytes=4)
    write_llmc(tmp_path / "a.bin", np.array([0, 1, 2, 0, 0, 3], "uint16"))
    write_llmc(tmp_path / "b.bin", np.array([], "uint16"))
    write_llmc(tmp_path / "c.bin", np.array([4, 0], "uint16"))
    assert ids(read(tmp_path, bos_id=0)) == [[0, 1, 2], [0], [0, 3], [4], [0]]
    pipe = pickle.loads(pickle.dumps(read(tmp_path, eos_id=0)))
    assert ids(pipe) == [[0], [1, 2, 0], [0], [3], [4, 0]]
    with pytest.raises(sp.DataError, match=r"a\.bin never has the token 9"):
        read(tmp_path, eos_id=9)
    with pytest.raises(sp.UsageError, match="other data"):
        read(tmp_path, bos_id=0).restore(pipe.checkpoint(0, 1))


def test_documents_keep_the_laws_and_convert(tmp_path, capsys):
    path = write_megatron(tmp_path / "a.bin", np.arange(1, 16, dtype="uint16"), LENGTHS)
    check_laws(read(path, index_field="at").shuffle_shards(), num_workers=0)
    main(["info", str(path)])
    assert "tokens" in capsys.readouterr().out
    main(["convert", str(path), str(tmp_path / "paged")])
    assert ids(sp.open_dataset(tmp_path / "paged")) == ids(read(path))


def test_what_would_be_misread_is_refused(tmp_path):
    tokens = np.arange(15, dtype="uint16")
    indexed = write_megatron(tmp_path / "a.bin", tokens, LENGTHS)
    headed = write_llmc(tmp_path / "b.bin", tokens)
    tokens.tofile(bare := tmp_path / "c.bin")
    (short := tmp_path / "d.bin").write_bytes(headed.read_bytes()[:-2])
    floats = write_megatron(tmp_path / "e.bin", tokens.astype("float32"), LENGTHS)
    open_ended = write_megatron(tmp_path / "f.bin", tokens, LENGTHS, [0, 2])
    write_megatron(cut := tmp_path / "g.bin", tokens[:-1], LENGTHS)
    for source, options, message in [
        (bare, {}, "dtype='uint16'"),
        (bare, {"dtype": "float16"}, "integers"),
        (bare, {"dtype": "uint32"}, "no whole number"),
        (headed, {"dtype": "uint32"}, "holds uint16"),
        ([indexed, headed], {}, "one kind"),
        (indexed, {"eos_id": 0}, "one of"),
        (indexed.with_suffix(".idx"), {"dtype": "uint8"}, r"List its \.bin"),
        (short, {}, r"d\.bin has 1052 bytes"),
        (floats, {}, "type code 7"),
        (open_ended, {}, "end_document"),
        (cut, {}, r"g\.bin has 28"),
    ]:
        with pytest.raises(sp.PipeError, match=message):
            read(source, **options)


def test_read_npy_passes_over_an_offset_and_refuses_known_headers(tmp_path):
    files = sp.list_shards(write_llmc(tmp_path / "a.bin", np.arange(4, dtype="uint16")))
    pipe = files.read_npy("input_ids", dtype="uint16", offset=1024)
    assert ids(pipe) == [0, 1, 2, 3]
    assert len(files.read_npy(dtype="uint16", offset=0)) == 516
    np.save(tmp_path / "b.npy", np.arange(4))
    for shards, options, message in [
        (files, {"dtype": "uint16"}, "offset=1024"),
        (files, {}, r"read_tokens\(\)"),
        (files, {"dtype": "uint16", "offset": 2000}, "fewer than offset"),
        (sp.list_shards(tmp_path / "b.npy"), {"offset": 8}, "give dtype="),
        (sp.list_shards(tmp_path / "b.npy"), {"dtype": "int64", "offset": 8}, "leave offset="),
    ]:
        with pytest.raises(sp.PipeError, match=message):
            shards.read_npy(**options)


def test_an_indexed_file_still_reads_as_bare_numbers(tmp_path):
    path = write_megatron(tmp_path / "a.bin", np.arange(15, dtype="uint16"), LENGTHS)
    assert sp.open_dataset(path, dtype="uint16")[14] == {"data": 14}
