"""Links are read, and every member that reaches no sample is counted, by every route."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from support.internals import set_limits
from support.peer_writers import dali_index, make_tar, numbered, tar_bytes
from support.reading import identity, shards_of

import shardpipes as sp

GOLDEN = Path(__file__).parents[1] / "golden"


def link(name, target, type=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, target
    return info


def symlink(name, target):
    return link(name, target, tarfile.SYMTYPE)


@pytest.fixture(params=["scanned", "indexed", "streamed", "gzip", "command"])
def read(request, tmp_path, caplog):
    def read(members, fields=None, format=tarfile.PAX_FORMAT):
        source = path = make_tar(tmp_path / "a.tar", members, format)
        if request.param == "indexed":
            sp.index_tar(path)
        elif request.param == "gzip":
            path.write_bytes(gzip.compress(tar_bytes(members, format)))
        elif request.param == "command":
            source = f"pipe:cat {path}"
        caplog.clear()
        index = "auto" if request.param != "streamed" else False
        pipe = sp.list_shards(source, allow_commands=True).read_tar(fields, index=index)
        samples = list(pipe)
        assert list(pipe) == samples
        return samples, caplog.messages

    return read


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_links_give_the_bytes_of_their_targets(read, format):
    long = "d/" + "n" * 200
    members = [
        symlink("d/0.cls", "../e/4.cls"),  # forwards, and to another link
        (f"{long}.cls", b"7"),
        link(f"{long}.cls", f"{long}.cls"),  # the same file, given twice
        link("d/2.cls", f"./{long}.cls"),
        ("d/2.txt", b"two"),
        symlink("d/3.txt", "2.txt"),
        link("e/4.cls", "d/2.cls"),
    ]
    samples, said = read(members, format=format)
    assert samples == [
        {"__key__": "d/0", "cls": b"7"},
        {"__key__": long, "cls": b"7"},
        {"__key__": "d/2", "cls": b"7", "txt": b"two"},
        {"__key__": "d/3", "txt": b"two"},
        {"__key__": "e/4", "cls": b"7"},
    ]
    assert not said


def test_a_hard_link_means_the_member_before_it(read):
    members = [("a.x", b"1"), link("b.x", "a.x"), ("a.x", b"2"), symlink("c.x", "a.x")]
    assert [sample["x"] for sample in read(members)[0]] == [b"1", b"1", b"2", b"2"]


def test_what_is_left_out_is_counted_once(read):
    members = [
        link("folder", "", tarfile.DIRTYPE),
        *((name, b"x") for name in ["README", "v1.2/blob", ".a.jpg", "__meta__/a.json"]),
        symlink("a.jpg", "v1.2/blob"),
        *(symlink(f"{n}.jpg", to) for n, to in enumerate(["/etc/hosts", "1.jpg", "folder"])),
        link("b.jpg", "nothing"),
        link("c.jpg", "", tarfile.FIFOTYPE),
    ]
    samples, (said,) = read(members)
    assert samples == [{"__key__": "a", "jpg": b"x"}]
    for count in ["2 without an extension, such as 'README'", "2 hidden", "4 linked", "1 neither"]:
        assert count in said


@pytest.mark.parametrize("fields", [["mp3"], None])
def test_a_key_with_a_dot_is_refused(read, fields):
    names = ["take 2.0.mp3", "take 2.1.mp3", "plain.mp3", "plain.vocals.mp3"]
    with pytest.raises(sp.DataError, match=r"a.tar has a sample .*'0.mp3'.*dotted_keys=True"):
        read([(name, b"x") for name in names], fields)


def test_fields_with_a_dot_and_the_files_of_macos_need_no_word(read):
    names = ["._a.png", "a.png", "a.seg.png", "b.jpg", "b.seg.png"]
    samples, said = read([(name, b"x") for name in names], ["png"])
    assert (samples, said) == ([{"png": b"x"}, {}], [])


def test_many_files_give_few_warnings(tmp_path, caplog):
    for n in range(20):
        make_tar(tmp_path / f"{n}.tar", [*numbered([n]), ("README", b"")])
    list(sp.list_shards(tmp_path).read_tar())
    assert len(caplog.messages) == 1 and "20 without an extension" in caplog.text
    list(sp.list_shards(tmp_path).read_tar(index=False))
    assert len(caplog.messages) == 1 + 5


def test_an_index_of_version_1_opens_and_says_what_it_lacks(caplog):
    old = shards_of(GOLDEN / "tar-v1-links/a.tar").read_tar()
    assert [sample.get("cls") for sample in list(old)] == [b"7", None, None]
    assert "2 missing from the index" in caplog.text and "1 without an extension" in caplog.text
    assert identity(shards_of(GOLDEN / "tar-v2/a.tar").read_tar()) == identity(old)


def test_version_2_is_read_and_written_as_ever(tmp_path, caplog):
    samples = list(shards_of(GOLDEN / "tar-v2/a.tar").read_tar())
    assert [sample["cls"] for sample in samples] == [b"7"] * 3
    assert "1 without an extension, such as 'README'" in caplog.text
    sp.index_tar(shutil.copy(GOLDEN / "tar-v2/a.tar", tmp_path))
    index = (tmp_path / "a.tar.sp.idx").read_bytes()
    assert index == (GOLDEN / "tar-v2/a.tar.sp.idx").read_bytes()
    (tmp_path / "a.tar.sp.idx").write_bytes(index.replace(b"README", b"README"[::-1]))
    with pytest.raises(sp.DataError, match="left out is damaged"):
        shards_of(tmp_path / "a.tar").read_tar()


@pytest.mark.parametrize("extra", [0, 1, 5])
def test_gaps_are_found_among_pax_headers(tmp_path, caplog, monkeypatch, extra):
    set_limits(monkeypatch, tar_local_gaps=3)
    members = [(f"é{n}.txt", b"x") for n in range(20)]  # each name needs a PAX header
    for n in range(extra):
        members.insert(3 * n + 2, link(f"l{n}.txt", "é0.txt"))
    index = dali_index(make_tar(tmp_path / "a.tar", members, tarfile.PAX_FORMAT))
    lines = [line for line in index.read_text().splitlines()[1:] if " l" not in line]
    index.write_text("\n".join(["v1.2 20", *lines, ""]))
    assert len(list(sp.list_shards(tmp_path).read_tar())) == 20
    assert (f"{min(extra, 3)} missing from" in caplog.text) if extra else not caplog.text
    assert ("not checked" in caplog.text) == (extra > 3)


def test_an_older_dali_index_is_passed_over(tmp_path):
    make_tar(tmp_path / "a.tar", numbered([1]))
    (tmp_path / "a.idx").write_text("v1.1 1\ncls 512 1 txt 1536 6\n")
    assert len(sp.list_shards(tmp_path).read_tar(index=True)) == 1


def test_lists_joined_by_two_colons(tmp_path):
    (tmp_path / "x::y").mkdir()
    b, a, c = (make_tar(tmp_path / n, numbered([1])) for n in ["b.tar", "a.tar", "x::y/c.tar"])
    assert [s.path for s in sp.list_shards(f"{b}::{a}")] == [str(b), str(a)]
    assert [s.path for s in sp.list_shards(f"{tmp_path}/x::y/*.tar")] == [str(c)]
    assert len(sp.list_shards(f"pipe:cat {a}::pipe:cat {b}", allow_commands=True)) == 2


def test_a_command_whose_output_changes_gives_no_wrong_target(tmp_path):
    for n, name in enumerate("aab"):
        make_tar(tmp_path / f"{n}.tar", [(f"{name}.x", name.encode()), link("c.x", "a.x")])
    command = f"pipe:cd {tmp_path}; n=$(ls | grep -c ran); touch ran$n; cat $n.tar"
    with pytest.raises(sp.DataError, match="gave other members when it was read again"):
        list(sp.list_shards(command, allow_commands=True).read_tar())


def test_a_checkpoint_from_before_links_added_samples_gives_the_rest_of_its_epoch(tmp_path):
    def build(text):
        members = [("0.txt", text), link("1.txt", "0.txt"), ("2.txt", b"b"), link("2.id", "0.txt")]
        return sp.list_shards(make_tar(tmp_path / f"{text.decode()}.tar", members)).read_tar()

    state = json.loads((GOLDEN / "checkpoint-v1-links.json").read_text())
    (pipe := build(b"a")).restore(state)
    assert [[sample["__key__"] for sample in pipe] for _ in range(2)] == [["2"], ["0", "1", "2"]]
    with pytest.raises(sp.UsageError, match="other data"):
        build(b"c").restore(state)
