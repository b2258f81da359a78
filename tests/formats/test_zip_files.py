"""Zip files give the samples that a tar of the same members does."""

import io
import random
import zipfile

import pytest
from PIL import Image
from support.peer_writers import make_tar
from support.servers import file_server, s3_options

import shardpipes as sp
from shardpipes.testing import check_laws

MEMBERS = [
    (f"é/{n}.{field}", str(n).encode() * (n if field == "txt" else 1))
    for field in ("cls", "txt")
    for n in range(20)
    if n % 7 or field == "cls"
]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


class Unseekable(io.BytesIO):
    """Makes zipfile put sizes and checksums after the data, as streaming writers do."""

    def seek(self, *_):
        raise OSError


def make_zip(path, members, method=zipfile.ZIP_DEFLATED, kind=io.BytesIO, zip64=False):
    with zipfile.ZipFile(file := kind(), "w", method) as archive:
        for name, data in members:
            with archive.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    path.write_bytes(file.getvalue())
    return path


@pytest.mark.parametrize(
    "options", [{}, {"method": zipfile.ZIP_STORED}, {"kind": Unseekable}, {"zip64": True}]
)
def test_members_are_grouped_as_in_a_tar(tmp_path, options):
    litter = [("é/", b""), ("__MACOSX/é/._0.cls", b"x"), ("é/.DS_Store", b"x")]
    ours = sp.list_shards(make_zip(tmp_path / "a.zip", litter + MEMBERS, **options))
    tar = sp.list_shards(make_tar(tmp_path / "a.tar", MEMBERS))
    assert (
        list(ours.read_zip()) == list(tar.read_tar()) == list(sp.open_dataset(tmp_path / "a.zip"))
    )
    assert ours.read_zip(["txt"]).batch(2).peek() == {"txt": [None, b"1"]}
    assert ours.read_zip(["cls"]).decode().batch(3).peek()["cls"].tolist() == [0, 1, 2]
    merge = {"any": ["txt", "cls"]}
    assert list(ours.read_zip(["any"], merge=merge)) == list(tar.read_tar(["any"], merge=merge))


def test_the_laws_hold_on_any_storage(tmp_path):
    (folder := tmp_path / "bucket").mkdir()
    for number, members in enumerate([MEMBERS[:5], [], MEMBERS]):
        make_zip(folder / f"{number}.zip", members)
    pipe = sp.list_shards(folder).read_zip()
    check_laws(pipe.shuffle_shards().shuffle(9).batch(4))
    with file_server(tmp_path) as server:
        remote = sp.open_dataset("s3://bucket/*.zip", storage_options=s3_options(server.url))
        assert list(remote) == list(pipe) and len(remote) == 25


def test_photos_decode(tmp_path):
    Image.new("RGB", (8, 6)).save(photo := io.BytesIO(), "JPEG")
    path = make_zip(
        tmp_path / "a.zip", [("a.1.JPG", photo.getvalue()), ("b.jpg", photo.getvalue())]
    )
    with pytest.raises(sp.DataError, match="dotted_keys=True"):
        sp.list_shards(path).read_zip(["jpg"])
    pipe = sp.list_shards(path).read_zip(dotted_keys=True).decode({"jpg": sp.CenterCrop(4)})
    assert pipe.batch(2).peek()["jpg"].shape == (2, 3, 4, 4)


def test_other_methods_are_refused_by_name(tmp_path):
    with pytest.raises(sp.DataError, match=r"a.zip: 'é/0.cls' is compressed with lzma"):
        sp.open_dataset(make_zip(tmp_path / "a.zip", MEMBERS, zipfile.ZIP_LZMA))


@pytest.mark.fuzz
def test_damage_never_gives_other_bytes(tmp_path, caplog):
    whole, rng = make_zip(tmp_path / "a.zip", MEMBERS).read_bytes(), random.Random(0)
    known = sorted(data for _, data in MEMBERS)
    for number in range(200):
        data = bytearray(whole[: rng.randrange(len(whole))] if number % 10 == 0 else whole)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{number}.zip").write_bytes(data)
        try:
            samples = list(sp.list_shards(path).read_zip())
        except sp.DataError as error:
            assert path.name in str(error)
        else:
            found = sorted(v for s in samples for v in s.values() if type(v) is bytes)
            assert found == known or f"{path.name}: members are left out" in caplog.text


def test_image_folder_reads_a_zip_as_its_unpacked_folder(tmp_path):
    names = ["dog/b.2.png", "cat/x/a.JPG", "cat/a.gif", "cat/a.jpg", "cat/notes.txt", "LICENSE"]
    members = [(f"pets/train/{name}", name.encode()) for name in names]
    with zipfile.ZipFile(make_zip(tmp_path / "a.zip", members)) as archive:
        archive.extractall(tmp_path)
    expected = sp.image_folder(tmp_path / "pets/train")
    make_zip(tmp_path / "b.zip", [*members, ("pets/val/cat/1.jpg", b""), ("__MACOSX/._pets", b"")])
    for root in ("a.zip", "b.zip/pets/train"):
        pipe = sp.image_folder(tmp_path / root)
        assert list(pipe) == list(expected) and pipe.classes == ["cat", "dog"] and len(pipe) == 4
    check_laws(pipe.shuffle(4).batch(2))
    with pytest.raises(sp.DataError, match=r"b.zip/pets/train/cat/a.gif \(sample 0\)"):
        pipe.decode().peek()
