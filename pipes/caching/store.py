"""Finding or making the store of a chain, filling it, and turning it into a paged dataset."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._util.arrays import Ints
from ..core.dataset import Dataset
from ..errors import PipeError, UsageError
from ..formats.paged.builder import Block
from ..formats.paged.classes import LABEL
from ..formats.paged.pages import PagedFiles, new_salt
from ..formats.paged.reader import assemble
from ..stages.fixed_input import length_of
from ..stages.node import Node
from ..storage import Spans
from ..storage.cache import key_of
from ..storage.cache.locks import locked
from ..storage.folder import LocalFolder
from ..writing.inputs import ChainSource
from ..writing.shards import SHARD_BYTES, ProgressBar, ShardWriter
from ..writing.transaction import Output, Transaction, begin
from .description import Description, examine
from .inputs import hashes_of
from .journal import SUFFIX, Journal, block_of

_PREFIX, _DESCRIPTION, _KEY = ".cache-", "description.json", "key"
_PIECE_BYTES, _PIECE_SAMPLES = 2 << 20, 1024
_VERIFIED_BYTES = 4 << 30
_MOST_LEFT = 4096  # the most samples computed unasked, to fill the gap that `drop_last` leaves
_PAUSE_SECONDS = 30.0  # the longest copying between two batches; other ranks must not time out
_FREE_SECONDS, _LOOKING_SHARE = 1.0, 0.1  # time budget for scanning others' journals


def open_store(
    chain: Node,
    key: str,
    root: Path,
    is_dataset: bool,
    functions: bool,
    types: dict[str, tuple[str, bool]],
) -> SampleStore:
    """Find the store under `root` that was made from these inputs, or else make it.

    Args:
        key: Is the same for stores that differ only in the hashes of their inputs.
        is_dataset: Whether `root` is the dataset's folder. If not, each store has its own.
        functions: Whether the stages' functions count as inputs.
    """
    hashes = hashes_of(chain, functions=functions)

    def find() -> SampleStore | None:
        for file in sorted(root.glob(f"{_PREFIX}{key}-*/{_DESCRIPTION}")):
            with contextlib.suppress(OSError, ValueError):  # it is damaged, or being deleted
                if (description := Description.from_bytes(file.read_bytes())).fits(hashes):
                    return SampleStore(chain, description, file.parent, is_dataset)
        return None

    if (store := find()) and store.dataset:
        with contextlib.suppress(OSError):  # a kill can leave journals; the folder may be read-only
            store.delete_journals()
        return store
    keys = tuple(f"-{file.read_text()}.pages" for file in root.glob(f"{_PREFIX}*/{_KEY}"))
    if not all(shard.name.endswith(keys) for shard in root.glob("*.pages")):
        raise UsageError(
            f"{root} holds shards that cache() did not write. Give it an empty folder."
        )
    root.mkdir(parents=True, exist_ok=True)
    with locked(str(root / f"{_PREFIX}{key}.lock")):
        if not (store := find()):
            description, ids, block = examine(chain, hashes, functions, types)
            data = description.to_bytes()
            (folder := root / f"{_PREFIX}{key}-{key_of(data.decode()):032x}").mkdir(exist_ok=True)
            Journal(folder, length_of(chain)).append(ids, block)
            LocalFolder(str(folder)).put(_DESCRIPTION, data)
            store = SampleStore(chain, description, folder, is_dataset)
        (root / f"{_PREFIX}{key}.lock").unlink(missing_ok=True)
    return store


class _Process:
    """The state of one process that fills a store."""

    def __init__(self, chain: Node, folder: Path) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.source = ChainSource(chain)
        self.journal = Journal(folder, self.source.count)
        self.latest: tuple[bytes, Block | None] = (b"", None)
        """The last requested ids and their block, kept because each field requests them."""
        self._began, self._looked = time.monotonic(), 0.0

    def look(self) -> None:
        """Refresh the journal, unless that takes too much time because many processes write."""
        start = time.monotonic()
        if self._looked < _FREE_SECONDS + _LOOKING_SHARE * (start - self._began):
            self.journal.refresh()
            self._looked += time.monotonic() - start


class SampleStore:
    """The stored samples of a fixed chain. Many processes may read and fill it at once."""

    def __init__(
        self, chain: Node, description: Description, folder: Path, in_dataset: bool
    ) -> None:
        self.chain, self.description, self.folder = chain, description, folder
        self.count = length_of(chain)
        self.output = Output(folder.parent if in_dataset else folder, None)
        self._salt = new_salt()  # shared, so a page that one worker verified counts for all
        self._dataset: Dataset | None = None
        self._files: PagedFiles | None = None
        self._process: _Process | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_process": None}

    @property
    def dataset(self) -> Dataset | None:
        """The paged dataset, once it is whole."""
        if self._dataset is None and (self.folder / _KEY).exists():
            manifest, key = self.output.manifest(), (self.folder / _KEY).read_text()
            if manifest and all(name.endswith(f"-{key}.pages") for name in manifest.entries):
                entries = list(manifest.entries.values())
                found = self.output.shards({n: e.size for n, e in manifest.entries.items()})
                if len(found) == len(entries):
                    files = PagedFiles([*found.values()], entries, manifest.schema.page, self._salt)
                    self._dataset = assemble(files, manifest.schema, entries, None)
                    self._files, self._process = files, None
        return self._dataset

    def block(self, ids: Ints) -> Block | None:
        """Get these samples from the journals, or compute them. None once there is a dataset."""
        process = self._own()
        with process.lock:
            if process.latest[0] != (key := ids.tobytes()):
                process.latest = key, self._block(process, ids)
                left = min(max(self.count // 20, len(ids)), _MOST_LEFT)
                if process.latest[1] and process.journal.missing <= left:
                    self._finish(process)
            return process.latest[1]

    def prefetch(self, ids: Ints) -> bool:
        """Prefetch the inputs of the samples among `ids` that are not stored yet."""
        if (process := self._process) is None or process.pid != os.getpid():
            return False
        missing = process.journal.lacking(ids)
        return not len(missing) or process.source.take(missing).prefetch()

    def fill(self) -> Dataset:
        """Compute all missing samples, sharing the work with other processes that call this."""
        if self.dataset is None:
            process, size = self._own(), self._piece_size()

            def compute(number: int) -> None:
                ids = np.arange(number * size, min(number * size + size, self.count))
                if len(process.journal.lacking(ids)):
                    process.journal.refresh()
                    self._block(process, process.journal.lacking(ids))

            with process.lock:
                self._share("piece", -(-self.count // size), compute, wait=True)
                self._publish(process, wait=True)
        if (dataset := self.dataset) is None:
            raise PipeError(f"files were removed from {self.output} while cache() was filling it")
        return dataset

    def _own(self) -> _Process:
        if (process := self._process) is None or process.pid != os.getpid():
            self.folder.mkdir(parents=True, exist_ok=True)
            process = self._process = _Process(self.chain, self.folder)
        return process

    def _piece_size(self) -> int:
        return max(1, min(int(_PIECE_BYTES / sum(self.description.stored)), _PIECE_SAMPLES))

    def _lock(self, name: str, **options: bool) -> contextlib.AbstractContextManager[int]:
        return locked(str(self.folder / f"{name}.lock"), **options)

    def _block(self, process: _Process, ids: Ints, *, alone: bool = False) -> Block | None:
        """Get or compute a block. With `alone`, the caller holds the lock for computing."""
        journal, wanted = process.journal, np.unique(ids)
        rows = journal.read(wanted)
        if len(rows) < len(wanted):
            with contextlib.nullcontext() if alone else self._lock("computing", shared=True):
                process.look()
                rows |= journal.read(np.setdiff1d(wanted, list(rows)))
                if self.dataset:
                    return None
                if len(missing := journal.lacking(wanted)):
                    items = process.source.samples_at(missing)
                    rows |= journal.append(missing, self.description.encode(missing, items))
            process.look()
        if not len(ids):
            return None
        return block_of([rows[n] for n in ids.tolist()], self.description.schema, int(ids[0]))

    def _finish(self, process: _Process) -> None:
        """Compute the last few samples, and begin or continue to write the dataset."""
        if process.journal.missing:
            # This lock waits for the batches that other processes are computing.
            with self._lock("computing"):
                process.journal.refresh()
                missing, size = process.journal.lacking(np.arange(self.count)), self._piece_size()
                for start in range(0, 0 if self.dataset else len(missing), size):
                    self._block(process, missing[start : start + size], alone=True)
        self._publish(process, wait=False)

    def _publish(self, process: _Process, *, wait: bool) -> None:
        """Copy the journals into shards. Without `wait`, skip busy shards and stop early."""
        with self._lock("dataset"):
            if self.dataset or (transaction := self._begin()) is None:
                return
        stored, size = self.description.stored, self._piece_size()
        per_shard = max(1, int(SHARD_BYTES / sum(stored)))
        largest = stored.index(max(stored))
        writer = ShardWriter(transaction, self.description.encoder, per_shard, size, largest)

        def blocks(first: int, stop: int) -> Iterator[Block]:
            for start in range(first, stop, size):
                block = self._block(process, np.arange(start, min(start + size, stop)))
                if block is None:
                    raise transaction.taken_over()
                yield block

        def write(number: int) -> None:
            if not os.path.exists(f"{self.output}/{transaction.marker.name(number)}"):
                first = number * per_shard
                writer.write(
                    blocks(first, min(first + per_shard, self.count)), ProgressBar(quiet=True)
                )

        shards = -(-self.count // per_shard)
        try:
            process.journal.refresh()
            self._share("shard", shards, write, wait=wait)
            with self._lock("dataset"):
                if not self.dataset and transaction.commit(shards):
                    self._clean_up()
                    self._verify()
        except (OSError, PipeError):
            # If the dataset exists, a process that does not see our locks finished first.
            if not self.dataset:
                raise

    def _begin(self) -> Transaction | None:
        label = self.chain.traits.fields.get(LABEL)
        classes = (label and label.classes) or ()
        options = {"overwrite": True, "append": False, "part": False}
        transaction = begin(self.output, self.folder.name, classes, **options)
        if transaction:
            LocalFolder(str(self.folder)).put(_KEY, transaction.marker.key.encode())
        return transaction

    def _share(self, name: str, count: int, work: Callable[[int], None], *, wait: bool) -> None:
        """Run the tasks that no other process has locked.

        With `wait`, then also run the locked ones as they are released. Without it, stop after
        `_PAUSE_SECONDS`.
        """
        due, busy = time.monotonic() + _PAUSE_SECONDS, []
        for number in range(count):
            if not wait and time.monotonic() > due:
                return
            try:
                with self._lock(f"{name}-{number % 1024}", wait=False):
                    work(number)
            except BlockingIOError:
                busy.append(number)
        for number in busy if wait else ():
            with self._lock(f"{name}-{number % 1024}"):
                work(number)

    def delete_journals(self) -> None:
        for pattern in (f"*{SUFFIX}", "piece-*.lock", "shard-*.lock"):
            for file in self.folder.glob(pattern):
                file.unlink(missing_ok=True)

    def _verify(self) -> None:
        """Check the first pages while they are in memory, so that the next epoch need not."""
        if self.dataset and (files := self._files):
            numbers = np.flatnonzero(files.sizes.cumsum() <= _VERIFIED_BYTES)
            for number in numbers[:, None]:
                files.verify(Spans(files, number, 0 * number, files.bodies[number]))

    def _clean_up(self) -> None:
        """Delete the journals, and the stores whose dataset this one has replaced."""
        self.delete_journals()
        for other in Path(str(self.output)).glob(f"{_PREFIX}*/"):
            if other != self.folder:
                shutil.rmtree(other, ignore_errors=True)
