import importlib.util
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.kvikio import build_stand_in
from support.npy import chunks, take, values

from shardpipes.device.gds import driver, gds_status, on_device
from shardpipes.device.gds.plan import ReadPlan
from shardpipes.errors import DataError, PipeError, UsageError
from shardpipes.formats.npy import open_npy
from shardpipes.storage import Files, Spans, list_files


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    if not importlib.util.find_spec("kvikio") or not shutil.which("cc"):
        pytest.skip("needs kvikio and a C compiler")
    return build_stand_in(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_real_kvikio(tmp_path, libcuda, device):
    cases = Path(__file__).with_name("gds_cases.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "--basetemp=t", cases],
        cwd=tmp_path,
        env={**os.environ, "LD_PRELOAD": libcuda, "GDS_CASES_DEVICE": device},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_trial_read_names_its_path_and_leaves_nothing(tmp_path, libcuda, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_PRELOAD", libcuda)
    monkeypatch.setenv("KVIKIO_COMPAT_MODE", "OFF")  # on its own, this hangs without a GPU
    chunks(tmp_path, values((100, 100)), [100])
    assert str(gds_status(".", device="cpu")) == "compat: device='cpu' reads into host memory"
    assert os.listdir() == ["0.npy"]


def test_a_trial_without_the_gpu_or_out_of_time_says_so(monkeypatch):
    monkeypatch.setattr(driver, "carried", {})
    status = gds_status(device=99)
    assert status.path == "unavailable" and "cuda:99 needs that GPU" in status.reason
    assert "did not finish" in gds_status(timeout=0).reason


@pytest.mark.parametrize("seed", range(20))
def test_plans_are_aligned_and_cover_their_ranges(tmp_path, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 6, 512, 4096, 9001]))
    data = [rng.bytes(int(size)) for size in rng.integers(width, 300_000, 3)]
    for number, content in enumerate(data):
        (tmp_path / str(number)).write_bytes(content)
    file = rng.integers(3, size=12)
    offset = (
        np.array([rng.integers(len(data[n]) - width + 1) for n in file]) >> seed % 4 << seed % 4
    )
    plan = ReadPlan.of(Spans(Files(list_files(tmp_path)), file, offset, np.full(12, width)))
    buffer = np.zeros(plan.targets[-1], np.uint8)
    for at, view in zip(plan.targets, plan.reads.views(), strict=False):
        buffer[at : at + len(view)] = view
    wanted = b"".join(data[n][at : at + width] for n, at in zip(file, offset, strict=True))
    assert plan.gather(torch.from_numpy(buffer)).numpy().tobytes() == wanted
    assert not (plan.reads.offset % 4096).any() and not (plan.targets % 4096).any()
    assert plan.reads.size.sum() <= 12 * (width + (24 << 10))


def test_a_range_outside_its_file_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(bytes(5000))
    spans = Spans(Files(list_files(tmp_path)), *np.array([[0], [4990], [20]]))
    with pytest.raises(DataError, match="outside the file"):
        ReadPlan.of(spans)


class Machine:
    """Answers as kvikio would on a machine with this set-up. It reads nothing."""

    CompatMode = SimpleNamespace(ON="on", OFF="off")

    def __init__(self, mode="auto", cufile=True, module=True, compat=True, accepts=True):
        self.settings = {"compat_mode": mode, "is_gds_available": module}
        self.settings["allow_compat_mode"] = compat
        self.get, self.accepts = self.settings.get, accepts
        self.is_compat_mode_preferred = lambda: not cufile
        self.defaults = self.cufile_driver = self

    def driver_open(self):
        pass

    @contextmanager
    def set(self, name, value):
        old, self.settings[name] = self.settings[name], value
        yield
        self.settings[name] = old

    def CuFile(self, path, flags):
        if self.settings["compat_mode"] == "off" and not self.accepts:
            raise RuntimeError("cuFile error at: file.cpp: unsupported file type")
        return self.settings["compat_mode"]


@pytest.mark.parametrize(
    ("machine", "path", "reason"),
    [
        (Machine(compat=False), "direct", "compatibility mode is off"),
        (Machine(), "direct", "may still fall back"),
        (Machine(mode="on"), "compat", "KVIKIO_COMPAT_MODE"),
        (Machine(cufile=False), "compat", "/run/udev"),
        (Machine(module=False), "compat", "nvidia-fs"),
        (Machine(accepts=False), "compat", "unsupported file type"),
    ],
)
def test_the_route_follows_the_machine(machine, path, reason):
    mode, route = driver._open(machine, "a.npy", cuda=True)
    assert route.path == path and reason in route.reason
    assert mode == {"direct": "off", "compat": "on"}[path]


def test_without_kvikio_the_host_reads_or_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kvikio.defaults", None)
    monkeypatch.setattr(driver, "carried", type(driver.carried)())
    host = open_npy({"x": chunks(tmp_path, values((4, 3)), [4])})
    with pytest.raises(PipeError, match=r"fallback=False.*shardpipes\[gds\]"):
        on_device(host, device="cpu", fallback=False)
    with pytest.warns(UserWarning, match=r"shardpipes\[gds\]"):
        device = on_device(host, device="cpu")
    np.testing.assert_array_equal(take(device, [3, 1]).stack()["x"], values((4, 3))[[3, 1]])
    assert str(gds_status()).startswith("host, 24 bytes: ")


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
    with pytest.raises(UsageError, match=cause):
        on_device(open_npy({"x": chunks(tmp_path, values((4,), "U1"), [4])}), **options)
