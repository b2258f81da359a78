"""Members of tars and zips that are chosen by a pattern, and the paths of image folders."""

import io
import shutil
import tarfile
import zipfile

import pytest
from PIL import Image
from support.cli import main

import shardpipes as sp

MEMBERS = ["README.txt", "a.JPG", "a.cls", "b.left.jpg", "b.right.jpg", "b.cls", "c.png"]


@pytest.fixture(params=["indexed", "streamed", "zip"])
def read(request, tmp_path):
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as z,
    ):
        for name in MEMBERS:
            info = tarfile.TarInfo(name)
            info.size = len(name)
            tar.addfile(info, io.BytesIO(name.encode()))
            z.writestr(name, name)
    if request.param == "zip":
        return sp.list_shards(tmp_path / "a.zip").read_zip
    tars = sp.list_shards(tmp_path / "a.tar")
    return lambda *fields, **more: tars.read_tar(*fields, index=request.param == "indexed", **more)


def test_a_pattern_takes_its_members_and_their_samples_only(read):
    assert list(read(["__key__", "*.jpg"])) == [
        {"__key__": "a", "jpg": b"a.JPG"},
        {"__key__": "b", "left.jpg": b"b.left.jpg", "right.jpg": b"b.right.jpg"},
    ]
    assert list(read("*.png")) == [{"png": b"c.png"}]


def test_a_merged_field_takes_the_first_match(read):
    images = read(["image"], merge={"image": ["*.jpg", "png"]})
    assert [sample["image"] for sample in images] == [b"a.JPG", b"b.left.jpg", b"c.png"]


def test_a_pattern_that_matches_nothing_is_named(read):
    with pytest.raises(sp.UsageError, match=r"no field '\*.gif'; choose from .*'left.jpg'"):
        list(read(["*.gif"]))


def test_the_paths_of_a_folder_survive_conversion(tmp_path):
    paths = ["cat/1.png", "dög/sub/2.png"]
    for path in paths:
        (file := tmp_path / "pets" / path).parent.mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(file)
    for root in (
        tmp_path / "pets",
        shutil.make_archive(tmp_path / "pets", "zip", tmp_path, "pets"),
    ):
        assert sp.image_folder(root, path_field="path").decode().batch(2).peek()["path"] == paths
    assert not main(
        [
            "convert",
            f"{tmp_path}/pets",
            f"{tmp_path}/out",
            "--jpeg",
            "--path-field",
            "path",
            "--workers",
            "0",
        ]
    )
    assert sp.list_shards(tmp_path / "out").read_paged().column("path").tolist() == paths
