import io
import itertools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.cli import run
from support.paged import MANIFEST, UNFINISHED
from support.peer_answers import FILES, unpack_beton
from support.reading import is_indexed

import shardpipes as sp
from shardpipes import DataError, UsageError, write_paged

FORMATS = ["paged", "npy", "tar", "mds", "beton"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    write_paged([{"x": number} for number in range(5)], folder / "paged")
    np.save(folder / "a.npy", np.arange(5))
    peers = [
        FILES / "wds_plain/shard-*",
        FILES / "mds_zstd/data",
        unpack_beton("beton_raw", folder),
    ]
    return dict(zip(FORMATS, [folder / "paged", folder / "a.npy", *peers], strict=True))


def names(source):
    return [Path(shard).name for shard in sp.list_shards(source)]


def listed(source):
    return list(sp.list_shards(source))


def format_of(folder):
    return json.loads(run(f"info {folder} --json").out)["format"]


def touch(folder, *names):
    for name in names:
        (folder / name).write_bytes(b"{}")


@pytest.mark.parametrize(("stored", "asked"), list(itertools.product(FORMATS, FORMATS)))
def test_a_wrong_reader_names_the_right_one(sources, stored, asked):
    shards, first = sp.list_shards(sources[stored]), names(sources[stored])[0]
    if stored == asked:
        assert len(shards.read(asked)) == len(shards.read()) > 0
    else:
        with pytest.raises(UsageError, match=rf"{first}.*Use read_{stored}\(\)"):
            shards.read(asked)


@pytest.mark.parametrize("format", ["paged", "npy", "tar"])
@pytest.mark.parametrize("name", ["plain", "wrong.beton"])
def test_content_counts_for_more_than_the_name(sources, tmp_path, format, name):
    shutil.copy(listed(sources[format])[0], tmp_path / name)
    assert format_of(tmp_path) == format


def test_a_tar_is_known_whatever_its_first_member_is_called(tmp_path):
    with tarfile.open(
        tmp_path / "a.tar", "w", encoding="latin-1", format=tarfile.GNU_FORMAT
    ) as tar:
        tar.addfile(tarfile.TarInfo("\x93NUMPY.txt"), io.BytesIO())
    assert format_of(tmp_path) == "tar"


def test_a_stranger_among_the_shards_is_named(sources):
    with pytest.raises(UsageError, match=r"shard-000\.tar is in the tar format.*only the npy"):
        sp.list_shards([sources["npy"], sources["tar"]]).read()


def test_side_files_are_dropped_and_unknown_data_is_kept(tmp_path):
    touch(tmp_path, "a.bin", "a.idx", "README.md", "stats.json")
    assert set(names(tmp_path)) == {"a.bin", "README.md", "stats.json"}
    touch(tmp_path, "00.tar", "00.tar.sp.idx", "00.parquet", "00_stats.json", "other.parquet")
    assert names(tmp_path) == ["00.tar", "a.bin", "other.parquet"]
    assert names(tmp_path / "*.idx") == ["00.tar.sp.idx", "a.idx"]


def test_another_tools_index_hides_nothing(tmp_path, sources):
    touch(tmp_path, "index.json", "a.npy")
    assert names(tmp_path) == ["a.npy"]
    assert names([tmp_path, sources["mds"]]) == ["a.npy", *names(sources["mds"])]


@pytest.mark.parametrize("format", ["paged", "mds"])
def test_a_glob_over_a_manifest_and_its_shards_lists_them_once(sources, format):
    assert listed(sources[format] / "*") == listed(sources[format])


def test_an_unfinished_dataset_is_refused_unless_an_older_one_stands(tmp_path):
    write_paged([{"x": 1}], tmp_path)
    shards = listed(tmp_path)
    touch(tmp_path, UNFINISHED)
    assert listed(tmp_path) == listed(tmp_path / "*") == shards
    (tmp_path / MANIFEST).unlink()
    with pytest.raises(DataError, match="unfinished"):
        listed(tmp_path)


def test_commands_are_taken_for_tars_and_not_run(tmp_path):
    shards = sp.list_shards(f"pipe:touch {tmp_path}/ran", allow_commands=True)
    assert not is_indexed(shards.read())
    assert not (tmp_path / "ran").exists()


def test_unknown_files_and_options(tmp_path, sources):
    touch(tmp_path, "a.bin")
    with pytest.raises(UsageError, match=r"a\.bin is in none of the formats.*dtype="):
        sp.open_dataset(tmp_path)
    assert sp.open_dataset(tmp_path, dtype="u1", field="t").fields == ("t",)
    with pytest.raises(
        UsageError, match="mds files take no option 'patch'; they take allow_pickle"
    ):
        sp.open_dataset(sources["mds"], patch=(2,))
