"""Image folders, the decode stage, and bad samples."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support.chains import on_workers, run

import shardpipes as sp
from shardpipes.extend import Column, Dataset, FieldSpec, Format


def png(value, size=(6, 4)):
    file = io.BytesIO()
    Image.new("RGB", size, (value, 0, 255)).save(file, "PNG")
    return file.getvalue()


def test_the_frames_of_a_clip_are_cropped_alike(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8)
    sp.write_paged([{"image": Image.fromarray(noise)}] * 5, tmp_path)
    pipe = sp.list_shards(tmp_path).read_paged(window=sp.Window(3))
    (batch,) = pipe.decode({"image": sp.RandomResizedCrop(8)}).batch(3)
    assert batch["image"].shape == (3, 3, 3, 8, 8)
    assert (batch["image"] == batch["image"][:, :1]).all()
    assert not (batch["image"][0] == batch["image"][1]).all()


@pytest.fixture
def photos(tmp_path):
    for number in range(12):
        folder = tmp_path / "photos" / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 255, (30 + number, 50, 3), np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.JPG", "JPEG")
    return tmp_path / "photos"


def test_image_folder_agrees_with_torchvision(photos):
    datasets = pytest.importorskip("torchvision.datasets")
    (photos / "a" / "deep").mkdir()
    (photos / "a" / "deep" / "é.png").write_bytes(png(1))
    (photos / "a" / "notes.txt").write_text("no image")
    theirs = datasets.ImageFolder(photos, loader=lambda path: (photos / path).read_bytes())
    assert [(s["image"], s["label"]) for s in sp.image_folder(photos)] == list(theirs)


def test_image_folder_passes_over_hidden_files_and_loops(photos):
    (photos / "a" / "._0.JPG").write_bytes(b"resource fork")
    (photos / ".ipynb_checkpoints").mkdir()
    (photos / "b" / "loop").symlink_to(photos)
    assert [sample["label"] for sample in sp.image_folder(photos)] == [0] * 6 + [1] * 6
    (photos / "c").mkdir()
    with pytest.raises(sp.DataError, match="holds no image"):
        sp.image_folder(photos)


def test_the_main_job_and_its_fast_path_equal_the_plain_one(photos, tmp_path):
    sp.write_paged(sp.image_folder(photos), tmp_path / "data", encode={"image": sp.Jpeg()})
    shards = sp.list_shards(tmp_path / "data").shuffle_shards().split_by_rank().split_by_worker()
    samples = shards.read_paged().shuffle(50_000)
    crop = {"image": sp.RandomResizedCrop(16, flip=True)}
    pipe = samples.decode(crop, threads=2).batch(5, drop_last=True).limit_epoch(3)
    batches = list(torch.utils.data.DataLoader(pipe, batch_size=None, num_workers=2))
    image = batches[0]["image"]
    assert (image.shape, image.dtype) == ((5, 3, 16, 16), torch.uint8)
    assert image.is_contiguous(memory_format=torch.channels_last)
    one_by_one = samples.map(dict).decode(crop, threads=0).batch(5, drop_last=True).limit_epoch(3)
    assert run(batches) == run(one_by_one)


def test_decode_goes_by_extension_and_leaves_the_rest():
    sample = {"a.png": png(7), "cls": b"3", "json": b"[1]", "txt": b"x", "bin": b"?", "id": 5}
    decoded = sp.from_iterable([sample]).decode({"txt": None}).peek()
    assert decoded.pop("a.png")[:, 0, 0].tolist() == [7, 0, 255]
    assert decoded == {"cls": 3, "json": [1], "txt": b"x", "bin": b"?", "id": 5}


def test_a_bytes_field_named_like_an_extension_stays_bytes(tmp_path):
    sp.write_paged([{"id": b"\x00\xff", "index": b"abc", "meta.json": b"[1]"}], tmp_path)
    sample = sp.list_shards(tmp_path).read_paged().decode().peek()
    assert sample == {"id": b"\x00\xff", "index": b"abc", "meta.json": [1]}


@pytest.fixture
def damaged(tmp_path):
    images = [b"\xff\xd8\xffjunk" if n in (3, 8) else png(n) for n in range(10)]
    sp.write_paged([{"image": image, "n": n} for n, image in enumerate(images)], tmp_path)
    return sp.list_shards(tmp_path).split_by_rank(mask="valid").split_by_worker().read_paged()


def test_a_corrupt_image_is_named_by_shard_sample_and_field(damaged):
    for source in (damaged, damaged.map(dict), damaged.filter(len)):
        with pytest.raises(sp.DataError, match=r"\.pages, sample 3 .*field 'image'"):
            run(source.decode({"image": sp.Resize((2, 2))}).batch(5))


def test_bad_samples_are_skipped_named_and_counted(damaged, caplog):
    pipe = damaged.decode({"image": sp.Resize(2)}, on_error="skip")
    assert [sample["n"] for sample in pipe] == [0, 1, 2, 4, 5, 6, 7, 9]
    assert ["sample 3" in caplog.messages[0], "sample 8" in caplog.messages[1]] == [True, True]
    assert len(list(pipe.loader(2))) == 8 and pipe.bad_samples() == 2
    with pytest.raises(sp.DataError, match="max_errors"):
        run(damaged.decode({"image": sp.Resize(2)}, on_error="skip", max_errors=1))


def test_replacements_are_whole_samples_and_are_masked(damaged):
    for source in (damaged, damaged.filter(len)):
        samples = list(source.decode({"image": sp.Resize(2)}, on_error="replace"))
        assert all(sample["image"][0, 0, 0] == sample["n"] for sample in samples)
        assert [sample["valid"] for sample in samples] == [n not in (3, 8) for n in range(10)]
    pipe = damaged.decode({"image": sp.Resize(2)}, on_error="replace").batch(3)
    assert on_workers(pipe, 3) == run(pipe)


def test_a_long_run_of_bad_samples_is_replaced_from_afar():
    samples = sp.from_iterable([{"n": "x" if n < 300 else str(n)} for n in range(1000)])
    numbers = [s["n"] for s in samples.decode({"n": int}, on_error="replace", max_errors=300)]
    assert min(numbers) >= 300 and numbers[300:] == [*range(300, 1000)]


@pytest.mark.parametrize("count", [1, 5, 5000])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_a_wholly_bad_dataset_raises(on_error, count):
    bad = sp.from_iterable([{"png": b"junk"}] * count)
    for source in (bad, bad.filter(len)):
        with pytest.raises(sp.DataError, match="samples are bad"):
            run(source.decode(on_error=on_error))


CROP = {"image": sp.RandomResizedCrop(4, flip=True)}


@pytest.fixture
def unsplit(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (11, 20, 20, 3), np.uint8)
    samples = [
        {"image": b"junk" if n in (3, 8) else sp.Jpeg()(noise[n]), "n": n, "name": str(n)}
        | {"a.json": b"[" if n == 5 else b"[%d]" % n}
        for n in range(11)
    ]
    sp.write_paged(samples, tmp_path / "unsplit")
    return sp.list_shards(tmp_path / "unsplit").read_paged()


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("decoder", [sp.RandomResizedCrop(4), sp.Resize(4)], ids=repr)
def test_replacing_in_the_batch_equals_replacing_one_by_one(unsplit, decoder, threads):
    source = unsplit.split_by_rank(mask="valid")
    decoded = source.decode({"image": decoder}, on_error="replace", threads=threads)
    pipe = decoded.batch(4)
    assert run(pipe) == run(decoded.filter(len).batch(4)) and pipe.bad_samples() == 3


def test_replacing_leaves_other_fields_to_be_gathered_whole(tmp_path):
    taken = []

    class Images(Column):
        spec = FieldSpec(kind="image")

        def values(self, ids, keys):
            return (b"junk" if n in (3, 8) else png(n) for n in ids.tolist())

    class Numbers(Column):
        spec = FieldSpec(np.dtype("int64"), ())

        def values(self, ids, keys):
            taken.append(len(ids))
            return iter(ids.tolist())

        def stack(self, ids, keys):
            return torch.tensor(ids)

    def open_both(shards):
        return Dataset(shards, [0, 11], {"image": Images(), "n": Numbers()})

    (tmp_path / "a.raw").write_bytes(bytes(11))
    samples = sp.list_shards(tmp_path / "a.raw").read(Format("raw", [], None, open_both))
    batch = samples.decode(CROP, on_error="replace").batch(11).peek()
    assert batch["n"].tolist() == batch["image"][:, 0, 0, 0].tolist()
    assert set(taken) == {1}  # the replacements alone


@pytest.mark.filterwarnings("ignore:batch..other")
def test_a_replacement_may_come_from_a_source_with_other_fields(unsplit, tmp_path):
    sp.write_paged([{"image": png(9), "other": 1}] * 30, tmp_path / "other")
    both = sp.concat([unsplit, sp.list_shards(tmp_path / "other").read_paged()])
    decoded = both.decode(CROP, on_error="replace")
    assert "other" in decoded.batch(10).peek()
    assert run(decoded.batch(10)) == run(decoded.filter(len).batch(10))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("place", range(4))
def test_no_replacement_is_valid_wherever_the_split_stands(unsplit, place, streamed):
    valid = []
    for rank in range(2):
        stages = [lambda p: p.decode(CROP, on_error="replace"), lambda p: p.batch(4)]
        stages += [lambda p: p.map(dict)]
        stages.insert(place, lambda p, r=rank: p.split_by_rank(mask="ok", rank=r, world_size=2))
        pipe = unsplit.filter(len) if streamed else unsplit
        for stage in stages:
            pipe = stage(pipe)
        valid += [n for batch in pipe for n in batch["n"][batch["ok"]].tolist()]
    assert sorted(valid) == [0, 1, 2, 4, 6, 7, 9, 10]


def test_a_mask_that_cannot_be_kept_true_is_reported(unsplit):
    def renamed(sample):
        return {"image": sample["image"], "ok": sample.get("valid")}

    with pytest.raises(sp.UsageError, match="field 'valid'"):
        list(unsplit.decode(CROP, on_error="replace").map(renamed).split_by_rank(mask="valid"))
    with pytest.raises(sp.UsageError, match="field 'valid'"):
        list(unsplit.split_by_rank(mask="valid").map(renamed).decode(CROP, on_error="replace"))


def test_a_repeat_in_a_stream_is_not_changed_by_work_on_the_original():
    def add_one(sample):
        sample["x"] += 1
        return int(sample["x"][0])

    samples = sp.from_iterable([{"cls": b"1"}, {"cls": b"?"}, {"cls": b"?"}]).filter(len)
    pipe = samples.map(lambda sample: {**sample, "x": np.zeros(1)}).decode(on_error="replace")
    assert list(pipe.map(add_one)) == [1, 1, 1]
