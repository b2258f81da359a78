"""Every check of the project. Plain `nox` runs lint, types, the site and one cell of the tests."""

import os
import shutil
import sys
from pathlib import Path

import nox

PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
TORCH = {"oldest": "torch==2.6.0", "newest": "torch==2.16.0"}
EXTRAS = ".[audio,gcs,hub,mds,parquet,remote,tiff,torchdata,video,volumes,webdataset]"
# Without their CUDA libraries these are 17 MB, and enough to read into host buffers.
KVIKIO = ["kvikio-cu13==26.10.*", "libkvikio-cu13==26.10.*", "rapids-logger==0.3.*"]
KVIKIO += ["cuda-pathfinder", "nvidia-cufile"]  # for its loader; only newer torch brings them
PROJECT = nox.project.load_toml("pyproject.toml")
TESTING = nox.project.dependency_groups(PROJECT, "test")

_running = f"{sys.version_info.major}.{sys.version_info.minor}"
nox.options.default_venv_backend = "uv"
nox.options.error_on_missing_interpreters = True
nox.options.sessions = [
    "lint",
    "typecheck",
    "docs",
    f"tests-{_running if _running in PYTHONS else PYTHONS[-1]}(torch='newest')",
]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # every spawned worker would compile torch anew


def install(
    session: nox.Session, *packages: str, torch: str | None = "newest", extras: str = EXTRAS
) -> None:
    """Install the project as users do, from a wheel built anew."""
    shutil.rmtree("build/lib", ignore_errors=True)  # it would keep deleted modules alive
    pins = [TORCH[torch]] if torch else []
    session.install("--reinstall-package=shardpipes", extras, *pins, *packages)


def install_peers(session: nox.Session, *packages: str) -> None:
    """Install the project beside the peers. Streaming needs an older huggingface-hub than `hub`."""
    extras = EXTRAS.replace("hub,", "")
    install(
        session, *packages, "-r", "benchmarks/requirements-peers.txt", torch=None, extras=extras
    )


def pytest(session: nox.Session, *arguments: str, **env: str) -> None:
    session.run("pytest", *arguments, *session.posargs, env=env)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff, on all code."""
    session.install("ruff==0.17.8")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")


@nox.session
def typecheck(session: nox.Session) -> None:
    """mypy, on the installed package."""
    install(session, "mypy==2.5.0", "types-tqdm")
    session.run("mypy", "-p", "shardpipes")


@nox.session
def docs(session: nox.Session) -> None:
    """The manual as a site, in build/site. A broken link or docstring fails it."""
    install(session, *nox.project.dependency_groups(PROJECT, "docs"))
    session.run("sphinx-build", "-q", "--fresh-env", "--fail-on-warning", "docs", "build/site")


@nox.session(python=PYTHONS)
@nox.parametrize("torch", list(TORCH))
def tests(session: nox.Session, torch: str) -> None:
    """The test suite, with the examples in docs and docstrings."""
    if (session.python, torch) == ("3.14", "oldest"):
        session.skip(f"{TORCH[torch]} has no wheel for Python 3.14")
    run_suite(session, torch)


@nox.session
def newest_torch(session: nox.Session) -> None:
    """The test suite with torch's latest release, which may be newer than the pinned one."""
    # Asked for alone, torch cannot be held back by another package's limits.
    session.install("--upgrade", "torch")
    version = session.run("python", "-c", "import torch; print(torch.__version__)", silent=True)
    run_suite(session, None, f"torch=={str(version).split()[-1].partition('+')[0]}")


def run_suite(session: nox.Session, torch: str | None, *pins: str) -> None:
    install(session, *pins, *TESTING, "torchvision", "timm", torch=torch)
    if sys.platform == "linux":
        session.install("--no-deps", *KVIKIO)
    pytest(session, "-n", "auto", "--maxprocesses=4", "--dist=worksteal")


@nox.session
def slow(session: nox.Session) -> None:
    """Installation from a wheel and from git, a Dask cluster, and other long tests."""
    tools = ["pip", "uv", "distributed", "torchvision"]
    install(session, *TESTING, *tools, "-r", "benchmarks/requirements.txt")
    pytest(session, "-m", "slow and not s3")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Every parser on damaged input, at length."""
    install(session, *TESTING)
    pytest(
        session,
        "-m",
        "fuzz",
        "-n",
        "auto",
        "--timeout=3600",
        FUZZ_SCALE=os.environ.get("FUZZ_SCALE", "30"),
    )


@nox.session
def frameworks(session: nox.Session) -> None:
    """Lightning, Accelerate and transformers on two CPU processes."""
    install(session, *TESTING, "lightning", "accelerate", "transformers", "datasets", "trl")
    pytest(session, "-m", "frameworks", HF_HUB_OFFLINE="1")


@nox.session
def s3(session: nox.Session) -> None:
    """A real S3 server on loopback. Needs SeaweedFS's `weed`, or micromamba to install it."""
    install(session, *TESTING)
    if not shutil.which("weed"):
        home = Path(session.create_tmp(), "seaweedfs").resolve()
        create = ["micromamba", "create", "-qy", "-p", str(home), "-c", "conda-forge", "seaweedfs"]
        session.run_install(*create, external=True)
        Path(session.bin, "weed").unlink(missing_ok=True)
        Path(session.bin, "weed").symlink_to(home / "bin" / "weed")
    pytest(session, "-m", "s3")


@nox.session
def fuse(session: nox.Session) -> None:
    """A real FUSE mount, then formats without maps. Needs cc, fuse3, libfuse3-dev and strace."""
    install(session, *TESTING, "torchvision")
    pytest(session, "-m", "fuse")
    inner = map(str, Path("tests/inner").glob("test_f*.py"))  # formats and fuzzers
    pytest(
        session, "tests/formats", "tests/fuzz", "tests/writing", *inner, SHARDPIPES_ACCESS="read"
    )


@nox.session
def gpu(session: nox.Session) -> None:
    """The tests that need a CUDA device."""
    install(session, *TESTING, ".[gds]")
    pytest(session, "-m", "gpu")


@nox.session(python="3.11", reuse_venv=True)
def peers(session: nox.Session) -> None:
    """Fresh files from FFCV, Streaming and WebDataset, read by them and by us."""
    install_peers(session, *TESTING)
    pytest(session, "-m", "peers")


@nox.session
def writers(session: nox.Session) -> None:
    """Fresh files from pandas, polars, DuckDB, datasets and FFmpeg. Needs the `ffmpeg` command."""
    install(session, *TESTING, "deltalake", "duckdb", "pandas", "polars")
    pytest(session, "-m", "writers", "tests/integration/test_writers.py", HF_HUB_OFFLINE="1")


@nox.session(python="3.12", reuse_venv=True)
def lerobot(session: nox.Session) -> None:
    """Fresh datasets from LeRobot, read by it and by us. torchcodec needs the system's FFmpeg."""
    install(session, *TESTING, "-r", "benchmarks/requirements-lerobot.txt", torch=None)
    # The last release to write version 2.1 lies over the new one, which spares a second torch.
    old = str(Path(session.create_tmp(), "v2.1").resolve())
    packages = ["lerobot==0.3.3", "datasets==3.6.0", "huggingface-hub==0.36.2", "numpy<2.3"]
    session.install("--target", old, "--no-deps", *packages, "deepdiff", "orderly-set", "imageio")
    pytest(session, "-m", "lerobot", LEROBOT_PYTHON="python", LEROBOT_V2=old)


@nox.session(python="3.11", reuse_venv=True)
def bench(session: nox.Session) -> None:
    """The benchmarks: `-- --photos DIR` beside the peers, or `-- --quick` alone."""
    if "--quick" in session.posargs:
        install(session, "-r", "benchmarks/requirements.txt", torch=None)
    else:
        install_peers(session)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(reuse_venv=True)
def demo(session: nox.Session) -> None:
    """Make a small dataset, convert it, and train on it."""
    session.install("--reinstall-package=shardpipes", ".")
    session.run("shardpipes", "demo", *session.posargs)
