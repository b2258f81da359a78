"""What holds for tar files however they are read: scanned, through an index, or streamed."""

import bz2
import gc
import gzip
import io
import lzma
import pickle
import tarfile

import pytest
from support.internals import kinds
from support.peer_answers import FILES, answers, check
from support.peer_writers import compress, make_tar, numbered, tar_bytes
from support.reading import batch_of, is_indexed, shards_of, take, why_streamed

from shardpipes import DataError, Shard, UsageError, index_tar

FORMATS = {"ustar": tarfile.USTAR_FORMAT, "gnu": tarfile.GNU_FORMAT, "pax": tarfile.PAX_FORMAT}


@pytest.fixture(params=["scanned", "indexed", "streamed"])
def read(request):
    def read(path, fields=None, **options):
        if request.param == "indexed":
            index_tar(path, **options)
        opened = shards_of(path).read_tar(fields, index=request.param != "streamed", **options)
        return list(pickle.loads(pickle.dumps(opened)))

    return read


def special(name, type, **attributes):
    info = tarfile.TarInfo(name)
    info.type = type
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info


def with_checksum(header, signed=False):
    header = header[:148] + b" " * 8 + header[156:512]
    total = sum(byte - 256 * (signed and byte > 127) for byte in header)
    return header[:148] + b"%06o\0 " % total + header[156:]


@pytest.mark.parametrize("index", ["auto", False])
@pytest.mark.parametrize("name", sorted(path.name for path in FILES.glob("wds_*")))
def test_values_are_those_that_webdataset_reads(name, index):
    opened = shards_of(*sorted((FILES / name).glob("*.tar*"))).read_tar(index=index)
    assert is_indexed(opened) == (bool(index) and name != "wds_gz")
    for sample, answer in zip(list(opened), answers(name), strict=True):
        assert sample.pop("__key__") == answer["key"]
        assert sample.keys() == answer["raw"].keys()
        for field, value in sample.items():
            check(value, answer["raw"][field])


@pytest.mark.parametrize("format", FORMATS)
def test_names(read, format, tmp_path):
    deep = "d" * 90 + "/" + "é" * 40
    long = "n" * (50 if format == "ustar" else 300)
    members = [
        special("./", tarfile.DIRTYPE),
        ("./.DS_Store", b"junk"),
        ("./._a.JPG", b"junk"),
        ("./a.JPG", b"1"),
        ("./._a.Seg.PNG", b"junk"),
        special("./a.link", tarfile.SYMTYPE, linkname="../elsewhere/a.JPG"),
        ("__MACOSX/a.jpg", b"junk"),
        ("./__MACOSX/x/a.jpg", b"junk"),
        ("__meta__/info.json", b"junk"),
        ("README", b"junk"),
        ("v1.2/README", b"junk"),
        ("./a.Seg.PNG", b""),
        (f"{deep}.jpg", b"2"),
        (f"v1.2/{long}.jpg", b"3"),
        ("caf\udce9.jpg", b"4"),
        ("../../up.jpg", b"5"),
    ]
    assert read(make_tar(tmp_path / "a.tar", members, FORMATS[format])) == [
        {"__key__": "./a", "jpg": b"1", "seg.png": b""},
        {"__key__": deep, "jpg": b"2"},
        {"__key__": f"v1.2/{long}", "jpg": b"3"},
        {"__key__": "caf\udce9", "jpg": b"4"},
        {"__key__": "../../up", "jpg": b"5"},
    ]


def test_dotted_keys(read, tmp_path):
    path = make_tar(tmp_path / "a.tar", [("a.1.jpg", b"1"), ("a.1.txt", b"2"), ("a.2.jpg", b"3")])
    assert read(path) == [{"__key__": "a", "1.jpg": b"1", "1.txt": b"2", "2.jpg": b"3"}]
    assert read(path, dotted_keys=True) == [
        {"__key__": "a.1", "jpg": b"1", "txt": b"2"},
        {"__key__": "a.2", "jpg": b"3"},
    ]


def test_fields_and_optional_members(read, tmp_path):
    path = make_tar(tmp_path / "a.tar", [("a.jpg", b"1"), ("a.txt", b"2"), ("b.jpg", b"3")])
    assert read(path, ["txt", "jpg"]) == [{"txt": b"2", "jpg": b"1"}, {"jpg": b"3"}]
    assert read(path, ["__key__"]) == [{"__key__": "a"}, {"__key__": "b"}]
    with pytest.raises(UsageError, match=r"no field 'png'; choose from .*'jpg', 'txt'"):
        read(path, ["png"])


def test_a_field_that_only_some_shards_have(tmp_path):
    members = [[("a.jpg", b"1")], [], [("b.seg.png", b"2"), ("b.jpg", b"3")]]
    paths = [make_tar(tmp_path / f"{n}.tar", each) for n, each in enumerate(members)]
    dataset = shards_of(*paths).read_tar()
    assert list(kinds(dataset).values()) == ["", "jpg", "png"]
    assert batch_of(dataset, [1, 0])["seg.png"] == [b"2", None]
    assert batch_of(dataset, [0]) == {"__key__": ["a"], "jpg": [b"1"]}
    assert take(dataset, []) == []


def test_scattered_members_are_grouped_by_an_index_and_refused_by_a_stream(tmp_path):
    members = [("a.jpg", b"1"), ("b.jpg", b"2"), ("a.txt", b"3"), ("b.txt", b"4")]
    shards = shards_of(make_tar(tmp_path / "a.tar", members))
    assert list(shards.read_tar()) == [
        {"__key__": "a", "jpg": b"1", "txt": b"3"},
        {"__key__": "b", "jpg": b"2", "txt": b"4"},
    ]
    with pytest.raises(DataError, match=r"'a' are not adjacent.*shardpipes index"):
        list(shards.read_tar(index=False))


def test_a_whole_sample_may_reuse_a_key(read, tmp_path):
    samples = read(make_tar(tmp_path / "a.tar", numbered([1, 2, 1])))
    assert [sample["cls"] for sample in samples] == [b"1", b"2", b"1"]


@pytest.mark.parametrize(
    "names", [["a.jpg", "a.JPG"], ["a.__key__"], ["a.jpg", "a.txt", "b.jpg", "a.jpg"]]
)
def test_a_repeated_field_is_an_error(read, names, tmp_path):
    with pytest.raises(DataError, match=r"a\.tar: .*sample 'a'"):
        read(make_tar(tmp_path / "a.tar", [(name, b"x") for name in names]))


@pytest.mark.parametrize("length", [0, 100, 512, 513, 1024, 2048, 4096, 4608])
def test_a_cut_is_an_error(read, length, tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(numbered(range(2)))[:length])
    with pytest.raises(DataError, match=r"a\.tar is cut short"):
        read(tmp_path / "a.tar")


def test_a_stream_holds_back_the_sample_at_a_cut(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(numbered(range(2)))[:3072])
    streamed = shards_of(tmp_path / "a.tar").read_tar(index=False)
    samples = iter(streamed)
    assert next(samples)["txt"] == b"text 0"
    with pytest.raises(DataError, match="cut short"):
        next(samples)


SOUND = tar_bytes(numbered(range(3)))
SPARSE = special("a.bin", tarfile.REGTYPE, pax_headers={"GNU.sparse.major": "1"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SOUND[:1025] + b"X" + SOUND[1026:], "offset 1024: there is no valid tar header"),
        (SOUND[:2048] + bytes(1024) + SOUND[3072:], "a header was wiped"),
        (SOUND + SOUND, "joined with cat"),
        (b"<html>" * 200, "no tar file"),
        (tar_bytes([SPARSE], tarfile.PAX_FORMAT), "sparse member"),
        (tar_bytes([("a" * 5000 + ".x", b"")], tarfile.GNU_FORMAT), "name of over 4096"),
        (with_checksum(SOUND[:124] + b"7" * 11 + SOUND[135:156] + b"x" + SOUND[157:]), "limit"),
        (tar_bytes([(f"a.{n}", b"") for n in range(4100)]), "dotted_keys=True"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(read, data, message, tmp_path):
    (tmp_path / "a.tar").write_bytes(data)
    with pytest.raises(DataError, match=rf"a\.tar.*{message}"):
        read(tmp_path / "a.tar")


def test_rare_spellings_of_headers(read, tmp_path):
    plain = tar_bytes([("é.txt", b"text")])
    base_256 = with_checksum(plain[:124] + b"\x80" + (4).to_bytes(11) + plain[136:])
    pax_size = special("é.txt", tarfile.REGTYPE, pax_headers={"size": "4"})
    for header in (base_256, with_checksum(plain, signed=True), pax_size.tobuf(tarfile.PAX_FORMAT)):
        (tmp_path / "a.tar").write_bytes(header + plain[512:])
        assert read(tmp_path / "a.tar") == [{"__key__": "é", "txt": b"text"}]


def test_a_name_may_look_like_compression(read, tmp_path):
    assert len(read(make_tar(tmp_path / "a.tar", [("BZh9.txt", b"")]))) == 1


@pytest.mark.parametrize("name", ["a.tar.gz", "a.tar"])
@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: compress("zstd", data)]
)
def test_compressed_files_stream_whatever_their_name(name, pack, tmp_path):
    path = tmp_path / name
    path.write_bytes(pack(SOUND[:2000]) + pack(SOUND[2000:]))
    streamed = shards_of(path).read_tar()
    assert "is compressed" in why_streamed(shards_of(path), format="tar")
    assert [sample["cls"] for sample in list(streamed)] == [b"0", b"1", b"2"]
    for refused in (lambda: shards_of(path).read_tar(index=True), lambda: index_tar(path)):
        with pytest.raises(UsageError, match="Decompress it"):
            refused()
    path.write_bytes(pack(SOUND)[:-12])
    with pytest.raises(DataError, match="cut short"):
        list(shards_of(path).read_tar())


class Trickle(io.RawIOBase):
    """A stream that gives at most 100 bytes at a time, as a pipe may."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def read(self, size):
        return self.data.read(min(size, 100))


def test_a_stream_reads_no_further_than_the_next_header(monkeypatch):
    source = Trickle(SOUND)
    monkeypatch.setattr(Shard, "open", lambda self: source)
    streamed = shards_of("pipe:anything", allow_commands=True).read_tar()
    samples = iter(streamed)
    assert next(samples) == {"__key__": "00000", "cls": b"0", "txt": b"text 0"}
    assert source.data.tell() == 2048 + 512
    del samples, streamed
    gc.collect()
    assert source.closed


def test_a_streamed_sample_has_a_limit(tmp_path):
    (tmp_path / "a.tar").write_bytes(with_checksum(SOUND[:124] + b"7" * 11 + SOUND[135:]))
    with pytest.raises(DataError, match="limit of 2147483648 bytes"):
        list(shards_of(tmp_path / "a.tar").read_tar(index=False))
