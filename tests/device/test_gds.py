import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.cli import run
from support.kvikio import build_stand_ins
from support.npy import chunks, values

from shardpipes import PipeError, UsageError, gds_status, list_shards


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    if not importlib.util.find_spec("kvikio") or not shutil.which("cc"):
        pytest.skip("needs kvikio and a C compiler")
    return build_stand_ins(tmp_path_factory.mktemp("driver"))


def run_cases(folder, *names, **env):
    cases = [Path(__file__).with_name(name) for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--basetemp=t", *cases],
        cwd=folder,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_real_kvikio_into_host_memory(tmp_path, libcuda):
    run_cases(tmp_path, "gds_cases.py", LD_PRELOAD=libcuda, GDS_CASES_DEVICE="cpu")


def test_real_kvikio_over_stand_in_cuda(tmp_path, libcuda):
    env = {"STAND_IN_LOG": str(tmp_path / "log"), "KVIKIO_COMPAT_MODE": "OFF"}
    (tmp_path / "log").touch()
    cases = "gds_cases.py", "stream_cases.py"
    run_cases(tmp_path, *cases, LD_PRELOAD=libcuda, GDS_CASES_DEVICE="cuda", **env)


SMALL_MACHINE = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
from support import stand_in_gpu
stand_in_gpu.install()
from shardpipes.cli import doctor_gpu
from shardpipes.diagnosis import gpu
doctor_gpu._SIZES["side"], doctor_gpu._ROUNDS, gpu._MATRIX = 52, 1, 128
doctor_gpu._SIZES["count"] = 32
"""


@pytest.mark.slow
@pytest.mark.parametrize("versions", [("26.6", "0.2"), ("26.10", "0.3")], ids=lambda v: v[0])
def test_the_installed_doctor_over_stand_in_cuda(tmp_path, versions):
    """With each kvikio that the extra may bring. Only the sizes differ from a user's run."""
    site, work, log = tmp_path / "site", tmp_path / "work", tmp_path / "log"
    pins = [f"{name}-cu13=={versions[0]}.*" for name in ("kvikio", "libkvikio")]
    pins += [f"rapids-logger=={versions[1]}.*", f"git+{Path(__file__).parents[2].as_uri()}"]
    install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", site, *pins], check=True)
    (site / "sitecustomize.py").write_text(SMALL_MACHINE + f"assert {str(site)!r} in gpu.__file__")
    work.mkdir()
    log.touch()
    env = {"LD_PRELOAD": build_stand_ins(tmp_path), "STAND_IN_LOG": log, "PYTHONPATH": site}
    env = os.environ | env | {"KVIKIO_COMPAT_MODE": "OFF"}
    command = [site / "bin" / "shardpipes", "doctor", "--gpu", "."]
    result = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True)
    print(told := result.stdout, result.stderr)
    assert result.returncode == 0 and "sitecustomize" not in result.stderr and not os.listdir(work)
    assert re.search("GPUDirect Storage +direct: ", told) and re.search("contexts +cuda:1\n", told)
    assert f"kvikio-cu13 {versions[0]}." in told
    assert told.count("  same") == 8 and told.count(" captured\n") == 5 and "GPU busy" in told


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["AUTO", "ON"])
def test_real_kvikio_on_a_gpu(tmp_path, mode):
    run_cases(tmp_path, "gds_cases.py", GDS_CASES_DEVICE="cuda", KVIKIO_COMPAT_MODE=mode)


@pytest.mark.gpu
def test_the_doctor_on_a_gpu(tmp_path):
    command = [sys.executable, "-m", "shardpipes", "doctor", "--gpu", "."]
    subprocess.run(command, cwd=tmp_path, check=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_doctor_says_that_it_needs_a_gpu_and_a_local_folder():
    assert "needs a CUDA device" in run("doctor --gpu", 1).err
    assert "no file or folder" in run("doctor --gpu no/such/folder", 2).err
    assert "not a local file or folder" in run("doctor --gpu s3://bucket/data", 2).err


def test_a_trial_read_names_its_path_and_leaves_nothing(tmp_path, libcuda, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_PRELOAD", libcuda)
    monkeypatch.setenv("KVIKIO_COMPAT_MODE", "OFF")  # on its own, this hangs without a GPU
    chunks(tmp_path, values((100, 100)), [100])
    assert str(gds_status(".", device="cpu")) == "compat: device='cpu' reads into host memory"
    assert os.listdir() == ["0.npy"]


def test_a_trial_without_the_gpu_or_out_of_time_says_so(tmp_path):
    chunks(tmp_path, values((100, 100)), [100])
    status = gds_status(tmp_path, device=99)
    assert status.path == "unavailable" and "cuda:99 needs that GPU" in status.reason
    assert "did not finish" in gds_status(tmp_path, timeout=0).reason


def test_without_kvikio_the_host_reads_or_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvikio.defaults", None)
    chunks(tmp_path, values((4, 3)), [4])
    shards = list_shards(tmp_path)
    with pytest.raises(PipeError, match=r"fallback=False.*\.\[gds\]"):
        shards.read_npy_gds(device="cpu", fallback=False)
    with pytest.warns(UserWarning, match=r"\.\[gds\]"):
        pipe = shards.read_npy_gds(device="cpu")
    (batch,) = pipe.select([3, 1]).batch(2)
    np.testing.assert_array_equal(batch["data"], values((4, 3))[[3, 1]])
    assert re.search(r"^host, 24 bytes: .*\.\[gds\]", str(gds_status()), re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:99"}, "use read_npy or read_paged"),
        ({"device": "meta"}, "CUDA devices"),
        ({"device": "graphics"}, "like 'cuda'"),
        ({"device": "cpu", "output": "jax"}, "'torch', 'cupy'"),
        ({"device": "cpu", "output": "cupy"}, "needs a CUDA device"),
        ({"device": "cpu"}, "no field of fixed-size numeric arrays"),
    ],
)
def test_bad_arguments(tmp_path, options, cause):
    chunks(tmp_path, values((4,), "U1"), [4])
    with pytest.raises(UsageError, match=cause):
        list_shards(tmp_path).read_npy_gds(**options)
