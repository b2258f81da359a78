"""Real jobs under torchrun, with gloo and DDP. Tests share launches, which take seconds each."""

import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scripts import EXAMPLES, TESTS, results_of, torchrun
from scripts.three_ranks import ids, shuffled

import shardpipes as sp
from shardpipes.recipes import imagenet

pytestmark = pytest.mark.timeout(400)

SAMPLES = 100  # 34, 33 and 33 on three ranks: in batches of 11, one would have a step more
SCORES = np.random.default_rng(0).integers(1, 1 << 30, SAMPLES)
OPTIONS = ["--epochs=3", "--classes=3", "--batch-size=4", "--size=32", "--save-every=2"]
STEPS = 6  # of examples/train.py, in an epoch on two ranks


def flat(nested):
    return [n for part in nested for n in flat(part)] if isinstance(nested, list) else [nested]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    assert (
        sp.write_paged({"id": np.arange(SAMPLES), "score": SCORES}, folder / "numbers").shards == 1
    )
    rng = np.random.default_rng(0)
    for split, count in [("train", 50), ("val", 17)]:
        for number in range(count):
            pixels = rng.integers(128, size=(40, 48, 3), dtype=np.uint8)
            pixels[..., number % 3] += 127
            (path := folder / "photos" / split / str(number % 3)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path / f"{number}.JPEG")
        imagenet.prepare(folder / "photos" / split, folder / split)
    for name in ("spawned", "restored"):
        (folder / name).mkdir()
    return folder


@pytest.fixture(scope="module")
def three(folder):
    output = torchrun(3, TESTS / "scripts/three_ranks.py", folder, log=folder / "three.log")
    assert "Traceback" not in output
    return results_of(folder, 3)


@pytest.fixture(scope="module")
def killed(folder, three):
    """What two ranks printed before one was killed in step 3 of epoch 1."""
    arguments = [folder, STEPS + 3, folder, *OPTIONS]
    log = folder / "two.log"
    output = torchrun(2, TESTS / "scripts/two_ranks.py", *arguments, log=log, fails=True)
    assert "SIGKILL" in output, output
    return output


def test_one_shard_feeds_three_ranks_of_two_workers(three):
    for epoch in zip(*three["epochs"], strict=True):
        assert [len(batches) for batches in epoch] == three["length"] == [9, 9, 9]
        seen = flat(list(epoch))
        assert set(seen) == set(range(SAMPLES)) and len(seen) == 102
    assert all(set(flat(first)) != set(flat(second)) for first, second in three["epochs"])
    assert len(set(three["weight"])) == 1


def test_masked_validation_gives_the_metric_of_one_process(three):
    assert three["totals"] == [[SCORES.sum(), SAMPLES, 3 * 4]] * 3


@pytest.mark.parametrize("way", ["by rank", "by group"])
def test_ranks_of_one_replica_get_the_same_batches(way, three, folder):
    first, second = (ids(shuffled(folder, rank=rank, world_size=2)) for rank in range(2))
    assert sorted(flat([first, second])) == list(range(SAMPLES))
    assert three[f"{way}, forked"] == [first, second, second]
    assert results_of(folder / "spawned", 3)[way] == [first, second, second]


def test_spawned_workers_know_ranks_that_only_a_store_gave(three, folder):
    shares = [ids(shuffled(folder, rank=rank, world_size=3)) for rank in range(3)]
    spawned = results_of(folder / "spawned", 3)
    assert spawned["by default"] == spawned["built early"] == three["by default, forked"] == shares
    assert spawned["left over"] == [[], [], []]


def test_two_ranks_get_just_what_three_had_not_seen(three, killed, folder):
    assert three["position"] == three["position"][:1] * 3
    seen = flat([epochs[1][:3] for epochs in three["epochs"]])
    restored = results_of(folder / "restored", 2)
    assert sorted(seen + flat(restored["rest"])) == list(range(SAMPLES))
    assert [len(batches) for batches in restored["rest"]] == [7, 7]
    assert sorted(flat(restored["next"])) == list(range(SAMPLES))


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(killed, folder):
    path = shutil.copy(folder / "killed.pt", folder / "resumed.pt")
    options = [*OPTIONS, "--workers=1", f"--checkpoint={path}"]
    output = torchrun(2, EXAMPLES / "train.py", folder, *options, log=folder / "resumed.log")
    assert "resuming epoch 1 at step 2" in output
    before, resumed, unbroken = (
        torch.load(folder / f"{name}.pt")["model"] for name in ("killed", "resumed", "unbroken")
    )
    assert not torch.equal(before["0.weight"], unbroken["0.weight"])
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert re.search(r"epoch 2: .*", output)[0] in killed


def test_the_script_goes_on_alone_from_two_ranks(killed, folder, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    main = runpy.run_path(str(EXAMPLES / "train.py"))["main"]
    steps, loss = [], torch.nn.functional.cross_entropy
    monkeypatch.setattr(
        torch.nn.functional, "cross_entropy", lambda *a: steps.append(a) or loss(*a)
    )
    path = shutil.copy(folder / "killed.pt", folder / "alone.pt")
    main([str(folder), *OPTIONS, f"--checkpoint={path}"])
    assert len(steps) == (50 - 2 * 2 * 4) // 4 + 50 // 4
    assert re.search(r"epoch 2: \d+ of 17 right", capsys.readouterr().out)


def test_the_script_scores_alike_alone_and_on_two_ranks(killed, folder):
    script = runpy.run_path(str(EXAMPLES / "train.py"))
    model = script["make_model"](3)
    model.load_state_dict(torch.load(folder / "unbroken.pt")["model"])
    loader = imagenet.val(folder / "val", 4, size=32).loader(then=imagenet.batch_operations())
    right, seen = script["validate"](model, loader, "cpu")
    assert seen == 17 and f"epoch 2: {right} of 17 right" in killed
