"""hf:// sources, against a Hub on loopback."""

import io
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import traceback

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.cli import main
from support.hub import TOKEN, Hub
from torch.utils.data import DataLoader

import shardpipes as sp
from shardpipes.recipes import hub_images

REPO = "hf://datasets/me/pets"
ROW = 4096


def write(folder, first=0, **rows):
    """npy files as `datasets` names its shards. Each row is filled with its number."""
    (folder / "data").mkdir(parents=True)
    (folder / "README.md").write_text(folder.name)
    for split, files in (rows or {"train": 3, "test": 1}).items():
        for number in range(files):
            data = np.arange(first, first := first + 20, dtype="i4").repeat(ROW).reshape(20, ROW)
            np.save(folder / f"data/{split}-{number:05}-of-{files:05}.npy", data)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(tmp_path / "cache"))
        hub.first = hub.push("me/pets", write(tmp_path / "first"))
        yield hub


def chain(source=f"{REPO}?split=train", **keywords):
    return sp.list_shards(source, **keywords).split_by_worker().read_npy().batch(5)


def numbers(batches):
    return [number for batch in batches for number in batch["data"][:, -1].tolist()]


def names(source, **keywords):
    return [shard.path.split("/", 5)[5] for shard in sp.list_shards(source, **keywords)]


def test_globs_folders_and_splits_over_paged_listings(hub):
    hub.page = 2
    train = [f"data/train-0000{n}-of-00003.npy" for n in range(3)]
    for ending in ("?split=train", "/data/train-*", "/**/train*", "@main/data/train-0000{0..2}*"):
        assert names(REPO + ending) == train
    assert names(f"{REPO}/data/") == ["data/test-00000-of-00001.npy", *train]
    assert next(iter(sp.list_shards(f"{REPO}/{train[0]}"))).path == f"{REPO}@{hub.first}/{train[0]}"
    assert numbers(chain()) == list(range(60))
    assert sp.open_dataset(f"{REPO}?split=test")[3]["data"][0] == 63


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (REPO, "several splits. Choose from test, train"),
        (f"{REPO}?split=val", "no split 'val'"),
        (f"{REPO}?config=en", "no config 'en'"),
        (f"{REPO}/data?split=train", "either a path"),
        (f"{REPO}/nothing/*", "no file matches"),
        (f"{REPO}@my/branch/data", "no revision 'my'.*%2F"),
        ("hf://datasets/me/cats", "refused access.*RepoNotFound"),
        ("hf://me/model/weights", "hf://datasets/OWNER/NAME"),
    ],
)
def test_wrong_addresses(hub, source, message):
    with pytest.raises(sp.PipeError, match=message):
        sp.list_shards(source)


def test_revisions(hub, tmp_path):
    with pytest.raises(sp.UsageError, match="@REVISION"):
        chain(storage_options={"revision": "v1"})
    refs = {
        "refs/pr/7": "refs/pr/7",
        "my/b": "my%2Fb",
        "refs/convert/parquet": "refs/convert/parquet",
    }
    for first, (ref, written) in enumerate(refs.items(), 100):
        commit = hub.push("me/pets", write(tmp_path / str(first), first, train=1), ref)
        for revision in (written, commit):
            assert numbers(chain(f"{REPO}@{revision}"))[0] == first
            assert numbers(chain(f"{REPO}@{revision}/data/*"))[0] == first


def test_the_readme_names_configurations(hub, tmp_path):
    parts = [{"split": "easy", "path": ["data/train-00002*", "./data/test-*"]}]
    configs = [
        {"config_name": "some", "data_files": parts},
        {"config_name": "one", "data_dir": "data", "data_files": "train-00001*", "default": True},
    ]
    hub.push("me/pets", tmp_path / "first", card={"configs": configs})
    assert numbers(chain(REPO)) == list(range(20, 40))
    assert numbers(chain(f"{REPO}?config=some&split=easy")) == list(range(40, 80))
    hub.push("me/pets", tmp_path / "first", card={"configs": ["some"]})
    with pytest.raises(sp.UsageError, match="malformed"):
        chain(REPO)


def push_files(hub, folder, paths, **more):
    for path in paths.split():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text("{}")
    hub.push("me/pets", folder, **more)


@pytest.mark.parametrize(
    ("chosen", "others", "split"),
    [
        ("a.jsonl b/c.jsonl", "README.md .gitattributes load.py dataset_infos.json", "train"),
        ("a.jsonl.gz b.json.gz c.jsonl", "assets/logo.PNG requirements.txt LICENSE", "train"),
        ("dev.jsonl my-val-1.jsonl", "train.jsonl devices.jsonl", "validation"),
        ("train/test.tar x/train_2/b.tar", "test/train.tar train/nshards.txt", "train"),
        ("0.tar 1.tar", "teaser.png", "train"),
        ("data/odd-00000-of-00001-ab.parquet", "data/odd.parquet", "odd"),
        ("data/train.parquet", "data/train.jsonl", "train"),
        ("data/uk/2021.parquet data/us/2020.parquet", "", "train"),
        ("data/val/0000.parquet", "data/train/0000.parquet", "validation"),
        ("city.json state.json", "", "train"),
    ],
)
def test_a_split_holds_the_files_that_datasets_gives_it(
    hub, tmp_path, monkeypatch, chosen, others, split
):
    push_files(hub, folder := tmp_path / "files", f"{chosen} {others}")
    assert names(f"{REPO}?split={split}") == chosen.split()
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    builder = datasets.load_dataset_builder(str(folder), cache_dir=str(tmp_path / "theirs"))
    theirs = [os.path.relpath(path, folder) for path in builder.config.data_files[split]]
    assert sorted(theirs) == sorted(chosen.split())


def test_the_conversion_of_the_hub_has_configurations(hub, tmp_path):
    paths = "en/partial-a/0000.parquet de/a/0000.parquet"
    push_files(hub, tmp_path / "files", paths, ref="refs/convert/parquet")
    assert names(f"{REPO}@refs/convert/parquet?config=en&split=a") == paths.split()[:1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data_files": "data/*", "filters": [["lang", "==", "en"]]}, "'filters'.*where"),
        ({"data_files": ["data/train*", "b.npy"]}, "names b.npy, which it does not hold"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_refused(hub, tmp_path, config, message):
    hub.push("me/pets", tmp_path / "first", card={"configs": [{"config_name": "en", **config}]})
    with pytest.raises(sp.UsageError, match=message):
        sp.list_shards(REPO)


def test_paged_datasets_odd_names_and_small_files(hub, tmp_path, capsys):
    sp.write_paged([{"x": n} for n in range(9)], tmp_path / "paged")
    (tmp_path / "paged/a b+c%20#é").write_text("odd")
    hub.small = 1 << 30
    hub.push("me/pets", tmp_path / "paged")
    assert [sample["x"] for sample in sp.list_shards(REPO).read_paged()] == list(range(9))
    with next(iter(sp.list_shards(f"{REPO}/a b+c%20#é"))).open() as stream:
        assert stream.read() == b"odd"
    for command in ("info", "verify"):
        assert not main([command, REPO])
    assert not main(["convert", f"{REPO}@{hub.first}?split=test", str(tmp_path / "out")])
    assert len(sp.open_dataset(tmp_path / "out")) == 20
    with pytest.raises(sp.UsageError, match="read-only"):
        sp.write_paged([{"x": 1}], REPO)


def test_the_recipe_goes_from_a_name_to_batches(hub, tmp_path):
    (tmp_path / "photos/data").mkdir(parents=True)
    for split, labels in {"train": range(12), "validation": range(12, 17)}.items():
        images = []
        for label in labels:
            Image.new("RGB", (60, 40), (10 * label, 0, 0)).save(file := io.BytesIO(), "PNG")
            images.append({"bytes": file.getvalue(), "path": None})
        features = {"img": {"_type": "Image"}, "label": {"_type": "Value", "dtype": "int64"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = pa.table({"img": images, "label": list(labels)}, metadata=metadata)
        pq.write_table(table, tmp_path / f"photos/data/{split}-00000-of-00001.parquet", 5)
    hub.push("me/pets", tmp_path / "photos")
    train = hub_images.train(f"{REPO}?split=train", 4, size=16, image="img")
    val = hub_images.val(f"{REPO}?split=validation", 4, size=16, image="img")
    for batches, labels in [(list(train), range(12)), (list(val), range(12, 17))]:
        assert sorted(label for batch in batches for label in batch["label"]) == list(labels)
        assert batches[0]["img"].shape == (4, 3, 16, 16)
        assert all((batch["img"][:, 0, 8, 8] == 10 * batch["label"]).all() for batch in batches)
    assert len(hub.resolved()) == 2

    state = train.checkpoint(0, 1)
    (tmp_path / "photos/README.md").write_text("new")
    hub.push("me/pets", tmp_path / "photos")
    (again := hub_images.train(f"{REPO}?split=train", 4, size=16, image="img")).restore(state)
    assert len(list(again)) == 2


def test_a_machine_resolves_each_file_once_until_it_expires(hub):
    pipe = chain()
    assert numbers(DataLoader(pipe.take(6), batch_size=None, num_workers=2)) == list(range(30))
    assert numbers(DataLoader(pipe, batch_size=None, num_workers=2)) == list(range(60))
    assert len(hub.resolved()) == 3 < len(hub.cdn.log)
    assert not any(request.headers["Range"] for request in hub.resolved())


def test_an_expired_address_is_renewed_once(hub):
    dataset = sp.open_dataset(f"{REPO}?split=test")
    hub.expire()

    def check(index):
        assert dataset[index]["data"][-1] == 60 + index

    for index in (3, 7, 15):  # each in a process that makes its own requests
        child = multiprocessing.get_context("fork").Process(
            target=check, args=(index,), daemon=True
        )
        child.start()
        child.join(100)
        assert child.exitcode == 0
    assert len(hub.resolved()) == 2


def test_the_next_run_asks_only_for_the_commit(hub):
    numbers(chain())
    hub.api.log.clear(), hub.cdn.log.clear()
    assert numbers(chain(f"{REPO}@{hub.first}?split=train")) == list(range(60))
    assert not hub.api.log
    assert numbers(chain()) == list(range(60))
    assert (len(hub.api.log), hub.cdn.log) == (1, [])


def test_the_rate_limit_is_waited_out(hub):
    hub.limit, began = (2, 0.9), time.monotonic()
    assert numbers(chain()) == list(range(60))
    assert hub.throttled == 1 and time.monotonic() - began > 1


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    numbers(chain())
    assert {request.authorization for request in hub.api.log} == {f"Bearer {TOKEN}"}
    assert {request.authorization for request in hub.cdn.log} == {None}
    assert all("/datasets/me/pets/" in request.path for request in hub.api.log)
    monkeypatch.setenv("HF_TOKEN", "hf_hush")
    for options in ({}, {"token": False}):
        with pytest.raises(sp.DataError, match="set HF_TOKEN") as caught:
            chain(storage_options=options)
        assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert hub.api.log[-1].authorization is None
    assert len(chain(storage_options={"token": TOKEN})) == 12
    with pytest.raises(sp.UsageError, match="both the Hub and a bucket"):
        sp.list_shards([REPO, "s3://b/c"], storage_options={"endpoint": hub.url, "token": TOKEN})


def test_a_renewed_login_is_used_and_never_pickled(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(TOKEN)
    shards = sp.list_shards(f"{REPO}?split=train")
    assert TOKEN.encode() not in pickle.dumps(shards)
    hub.token = "hf_renewed"
    (tmp_path / "home/token").write_text(hub.token)
    assert numbers(shards.read_npy().batch(5)) == list(range(60))


def test_offline_the_cache_serves(hub, monkeypatch):
    numbers(chain())
    hub.api.log.clear(), hub.cdn.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert numbers(chain()) == list(range(60))
    with pytest.raises(sp.PipeError, match="HF_HUB_OFFLINE is set"):
        chain(f"{REPO}?split=test")
    assert not hub.api.log and not hub.cdn.log


@pytest.mark.parametrize("listed", [True, False])
def test_what_the_hubs_own_tools_downloaded_is_read(hub, tmp_path, monkeypatch, listed):
    hub.small = 1 << 30
    code = "import huggingface_hub as h; h.snapshot_download('me/pets', repo_type='dataset')"
    subprocess.run([sys.executable, "-c", code], check=True)
    hub.api.log.clear()
    assert numbers(chain(cache_dir=tmp_path / "online")) == list(range(60)) and not hub.resolved()
    hub.api.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for tree in () if listed else (tmp_path / "home").rglob("trees/*.json"):
        tree.unlink()
    assert numbers(chain()) == list(range(60))
    next((tmp_path / "home").rglob("train-00001-*.npy")).unlink()
    with pytest.raises(sp.PipeError, match="HF_HUB_OFFLINE is set"):
        numbers(chain(cache_dir=tmp_path / "empty"))
    assert not hub.api.log


def test_a_resumed_run_is_told_the_address_of_its_version(hub, tmp_path):
    running = chain()
    state = json.loads(json.dumps(running.checkpoint(0, 10)))
    hub.push("me/pets", write(tmp_path / "only the README differs"))
    (pipe := chain()).restore(state)
    assert numbers(pipe) == list(range(50, 60))

    hub.push("me/pets", write(tmp_path / "second", 1000))
    assert numbers(running) == list(range(60))
    for load in (lambda p: p.restore(state), lambda p: p.load_state_dict(running.state_dict())):
        with pytest.raises(sp.UsageError, match="another version") as caught:
            load(chain())
    address = str(caught.value).split()[-1]
    assert address == f"{REPO}@{hub.first}?split=train"
    (pipe := chain(address)).restore(state)
    assert numbers(pipe) == list(range(50, 60))


def test_ranks_that_cannot_meet_are_warned(hub, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match=f"{REPO}@{hub.first}"):
        sp.list_shards(f"{REPO}/data")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["pass", "torch.distributed.init_process_group('gloo')"])
def test_ranks_see_one_commit_while_the_branch_moves(hub, tmp_path, start):
    commits = iter([hub.first, hub.push("me/pets", write(tmp_path / "second", 1000))])

    class Moving(dict):
        def get(self, ref):
            return next(commits) if ref == "main" else ref

    hub.refs["me/pets"] = Moving()
    (tmp_path / "ranks.py").write_text(
        f"import os, pathlib, torch, shardpipes as sp; {start}\n"
        f"pathlib.Path(os.environ['RANK']).write_text(repr(sp.list_shards('{REPO}/data')))"
    )
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "ranks.py"]
    environment = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(start != "pass"))}
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, check=True)
    assert next(commits, None) is None
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text()
