"""Converting pipes, to folders and to object storage."""

import cProfile
import io
import json
import os
import pickle
import pstats
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import unfinished
from support.buckets import s3_client
from support.paged import MANIFEST, contents, opened, plain, read, samples, shard_paths
from support.servers import s3_options, seaweedfs

import shardpipes as sp
from shardpipes import UsageError
from shardpipes.writing import info, repair, verify


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        path = tmp_path / "photos" / f"class{index // 4}" / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (40, 60, 3), np.uint8)).save(path)
    return tmp_path / "photos"


def test_photos_are_copied_or_encoded(photos, tmp_path):
    pipe = sp.image_folder(photos)
    sp.write_paged(pipe, tmp_path / "copied")
    assert read(tmp_path / "copied") == list(pipe)
    for workers in (0, 2):
        encode = {"image": sp.Jpeg(max_side=32)}
        sp.write_paged(pipe, tmp_path / str(workers), encode=encode, workers=workers)
    assert contents(tmp_path / "0") == contents(tmp_path / "2")
    first = sp.list_shards(tmp_path / "0").read_paged().decode().peek()
    assert first["image"].shape == (3, 21, 32)


def test_a_corrupt_photo_is_named(photos, tmp_path):
    (photos / "class1" / "05.png").write_bytes(b"not a photo")
    with pytest.raises(sp.DataError, match="sample 5: field 'image'"):
        sp.write_paged(sp.image_folder(photos), tmp_path / "out", encode={"image": sp.Jpeg()})


def test_another_setting_of_an_encoder_is_another_write(photos, tmp_path):
    options = {"shard_bytes": 10_000, "part": (0, 2)}
    pipe, out = sp.image_folder(photos), tmp_path / "out"
    sp.write_paged(pipe, out, encode={"image": sp.Jpeg(max_side=500)}, **options)
    with pytest.raises(UsageError, match="other input or options"):
        sp.write_paged(pipe, out, encode={"image": sp.Jpeg(max_side=400)}, **options)


def test_stored_arrays_are_copied_without_an_object_a_sample(tmp_path):
    x = np.arange(900_000).astype(np.int16).reshape(-1, 3)
    np.save(tmp_path / "x.npy", x)
    sp.write_paged({"data": x, "n": np.arange(len(x))}, tmp_path / "arrays")
    with cProfile.Profile() as profile:
        sp.write_paged(
            sp.list_shards(tmp_path / "x.npy").read_npy(index_field="n"), tmp_path / "npy"
        )
        sp.write_paged(sp.list_shards(tmp_path / "npy").read_paged(), tmp_path / "paged")
    assert pstats.Stats(profile).total_calls < len(x)
    shards = {shard_paths(tmp_path / name)[0].read_bytes() for name in ("arrays", "npy", "paged")}
    assert len(shards) == 1


@pytest.mark.parametrize(("name", "odd"), [("a.tar", 102), ("a.tar.gz", 5)])
def test_tar_members_that_few_samples_have(tmp_path, name, odd):
    with tarfile.open(tmp_path / name, "w:gz" if name.endswith("gz") else "w") as tar:
        for index in range(200):
            for ending in ["cls", "txt"][: 1 + (index == odd)]:
                member = tarfile.TarInfo(f"{index:03}.{ending}")
                member.size = 3
                tar.addfile(member, io.BytesIO(b"%3d" % index))
    pipe = sp.list_shards(tmp_path / name).read_tar()
    sp.write_paged(pipe, tmp_path / "out", workers=1)
    assert list(sp.list_shards(tmp_path / "out").read_paged().decode()) == list(pipe.decode())


def test_a_pipe_is_written_as_its_first_epoch(tmp_path):
    shuffled = sp.from_iterable(samples(90)).shuffle(90)
    for number, pipe in enumerate([shuffled, shuffled.filter(lambda item: item["label"] != 2)]):
        first = list(pipe)
        sp.write_paged(pipe, tmp_path / str(number))
        assert plain(read(tmp_path / str(number))) == plain(first)
    with pytest.raises(UsageError, match="never ends"):
        sp.write_paged(shuffled.repeat(), tmp_path / "endless")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("streamed", [False, True])
def test_the_chosen_epoch_and_rank_are_written(tmp_path, monkeypatch, streamed):
    def split(**place):
        pipe = sp.from_iterable([{"x": x} for x in range(24)]).shuffle(24).split_by_rank(**place)
        return pipe.filter(len) if streamed else pipe

    whole, share = list(split()), split(rank=1, world_size=4)
    share.set_epoch(3)
    sp.write_paged(share, tmp_path / "share", workers=1)
    assert read(tmp_path / "share") == list(share) != list(split(rank=1, world_size=4))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        for name, pipe in {"a": split(), "b": split(rank=rank, world_size=2)}.items():
            sp.write_paged(pipe, tmp_path / name, part="rank", shard_bytes=50)
    assert read(tmp_path / "a") == read(tmp_path / "b") == whole
    unsplit = sp.from_iterable(whole)
    for name, pipe in {
        "split": split(),
        "unsplit": unsplit.filter(len) if streamed else unsplit,
    }.items():
        sp.write_paged(pipe, tmp_path / name)
        assert read(tmp_path / name) == whole
    with pytest.raises(UsageError, match="all samples or this rank's"):
        sp.write_tar(split(), tmp_path / "tars")
    with pytest.raises(UsageError, match="splits itself by rank"):
        sp.write_paged(sp.from_iterable(dict.fromkeys("ab").keys(), already_split="rank"), tmp_path)


@pytest.mark.parametrize("write", [sp.write_paged, sp.write_tar])
@pytest.mark.parametrize("options", [{}, {"remainder": "drop"}, {"lanes": 6}])
def test_shares_are_neither_padded_nor_cut(tmp_path, write, options):
    numbers, found = sp.from_iterable([{"cls": n} for n in range(10)]), []
    for rank in range(3):
        write(
            numbers.split_by_rank(rank=rank, world_size=3, **options), out := tmp_path / str(rank)
        )
        found += [int(sample["cls"]) for sample in sp.open_dataset(out)]
    assert sorted(found) == list(range(10))


def test_write_tar_takes_what_write_paged_does(tmp_path):
    assert sp.write_tar({"cls": np.arange(3), "txt": list("abc")}, tmp_path) == 3
    assert sp.list_shards(tmp_path).read_tar(["cls", "txt"]).decode().peek() == {
        "cls": 0,
        "txt": "a",
    }


@pytest.mark.parametrize("kind", unfinished.INPUTS)
def test_a_write_that_release_0_1_began_is_continued(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    markers = json.loads((Path(__file__).parents[1] / "golden/unfinished-v1.json").read_text())
    (out := tmp_path / "out").mkdir()
    (out / "paged-unfinished.json").write_text(markers[kind])
    assert sp.write_paged(unfinished.INPUTS[kind](), out, **unfinished.OPTIONS).samples == 60


def test_a_dataset_can_replace_itself(tmp_path):
    sp.write_paged(samples(90), tmp_path, shard_bytes=20_000)
    pipe = pickle.loads(pickle.dumps(sp.list_shards(tmp_path).read_paged(["name", "row"])))
    with ThreadPoolExecutor(2) as executor:
        sp.write_paged(pipe, tmp_path, overwrite=True, executor=executor)
    assert list(opened(tmp_path).columns) == ["name", "row"] and len(read(tmp_path)) == 90


@pytest.mark.s3
def test_object_storage(tmp_path_factory, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
    items, url = samples(300), "s3://bucket/set"
    sp.write_paged(items, tmp_path / "local", shard_bytes=60_000)
    with seaweedfs(tmp_path_factory.mktemp("weed")) as endpoint:
        options = {"storage_options": s3_options(endpoint)}
        client = s3_client(endpoint)

        def write(source, **more):
            return sp.write_paged(source, url, shard_bytes=60_000, **options, **more)

        def stored():
            keys = [entry["Key"] for entry in client.list_objects_v2(Bucket="bucket")["Contents"]]
            return {
                key.removeprefix("set/"): client.get_object(Bucket="bucket", Key=key)["Body"].read()
                for key in keys
            }

        def served():
            return plain(list(sp.list_shards(url, **options).read_paged()))

        assert not write(items, part=(1, 2), workers=2).finished
        assert not info(url, **options)["finished"]
        with pytest.raises(sp.DataError, match="unfinished"):
            served()
        with pytest.raises(UsageError, match="other input"):
            write(items[1:])
        with ThreadPoolExecutor(2) as executor:
            assert write(items, executor=executor).finished
        assert stored() == contents(tmp_path / "local") and served() == plain(items)
        client.delete_object(Bucket="bucket", Key=f"set/{MANIFEST}")
        assert repair(url, **options)["rebuilt"] and stored() == contents(tmp_path / "local")
        write(items[:5], overwrite=True)
        write(items[5:9], append=True)
        assert served() == plain(items[:9]) and len(stored()) == 3
        assert verify(url, **options)["ok"]
