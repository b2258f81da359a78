"""A folder behind a real FUSE mount. Needs a C compiler, fuse3 and libfuse3-dev."""

import contextlib
import ctypes
import functools
import mmap
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

_COUNTERS = ["stats", "opens", "listings", "reads", "bytes", "most_in_flight"]
_KNOBS = ["latency_us", "direct_io", "attribute_seconds", "unstable", "bad_from", "bad_to"]


class Mount(ctypes.Structure):
    """The counters and knobs of mount.c. Reads that touch `bad_from` to `bad_to` fail."""

    _fields_ = [(name, ctypes.c_int64) for name in _COUNTERS + _KNOBS]
    path: Path

    @property
    def metadata_calls(self):
        return self.stats + self.opens + self.listings

    def reset(self):
        for name in _COUNTERS:
            setattr(self, name, 0)


@functools.cache
def _built():
    folder = tempfile.TemporaryDirectory()
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", source, "-o", f"{folder.name}/mount", *flags.split()], check=True)
    return folder


@contextlib.contextmanager
def mounted(source, **knobs):
    """By default it caches no attributes, keeps pages between opens, and has no hard links."""
    with tempfile.TemporaryDirectory() as folder:
        point, panel = Path(folder, "point"), Path(folder, "panel")
        point.mkdir()
        panel.write_bytes(bytes(Mount(**knobs)))
        with open(panel, "r+b") as file:
            mount = Mount.from_buffer(mmap.mmap(file.fileno(), 0))
        mount.path = point
        server = subprocess.Popen([f"{_built().name}/mount", source, point, panel])
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (most, most))
        try:
            while not os.path.ismount(point):
                if server.poll() is not None:
                    raise RuntimeError("FUSE cannot mount here: is there a /dev/fuse to write to?")
                time.sleep(0.01)
            yield mount
        finally:
            subprocess.run(["fusermount3", "-quz", point])
            server.kill()
            server.wait()
