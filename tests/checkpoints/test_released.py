"""A released checkpoint gives the rest of its epoch's samples, in their order."""

import json
import tarfile
from pathlib import Path

import pytest
from checkpoints.cases import CASES
from checkpoints.record import rest_of_epoch

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDED = json.loads((GOLDEN / "checkpoints-v2.json").read_text())


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(GOLDEN / "checkpoints-v2-data.tar.xz") as tar:
        tar.extractall(folder / "data", filter="data")
    return folder


@pytest.mark.filterwarnings("error:the (checkpoint|state_dict)")
@pytest.mark.parametrize("name", CASES)
def test_the_rest_of_the_epoch_follows(name, datasets, monkeypatch):
    monkeypatch.chdir(datasets / "data")
    monkeypatch.setenv("SHARDPIPES_CACHE_DIR", str(datasets / "cache"))
    for saved in RECORDED[name]:
        assert rest_of_epoch(CASES[name], saved["state"]) == saved["rest"]
