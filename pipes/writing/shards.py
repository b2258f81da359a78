"""Writing shards: one after another in this process, or each as a task of an executor."""

from __future__ import annotations

import itertools
import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from pathlib import Path

from .._util.executor import Executor
from .._util.wording import call_or_command
from ..errors import PipeError
from ..formats.paged.builder import Block, build_shard, edges_of
from ..formats.paged.shard import Footer
from .encoding import BlockEncoder
from .inputs import Piece
from .transaction import Transaction, other_input
from .workers import pickled

SHARD_BYTES = 256 << 20


class ProgressBar:
    """Tells the user how many samples are written, and gives each warning once."""

    def __init__(self, count: Callable[[int], object] = int, *, quiet: bool = False) -> None:
        self.count, self._quiet = count, quiet
        self.warned: set[str] = set()

    def warn(self, texts: Iterable[str]) -> None:
        for text in sorted(set(texts) - self.warned):
            self.warned.add(text)
            if not self._quiet:
                warnings.warn(text, stacklevel=2)


Running = dict[Future[set[str]], tuple[int, int, int]]
"""The running tasks of an executor, each with its range of samples and its pickled size."""

_MAX_TASKS = 1024
_MAX_TASK_BYTES = 1 << 30  # of pickled input that waits for an executor


@dataclass(frozen=True)
class ShardWriter:
    """Writes any shard of one transaction. It is sent to executors."""

    transaction: Transaction
    encoder: BlockEncoder
    per_shard: int
    per_piece: int
    largest: int
    """The index of the field that stores the most bytes."""

    def missing(
        self, pieces: Iterable[Piece], finished: dict[int, Footer], progress: ProgressBar
    ) -> Iterator[Piece]:
        """Yield the pieces of unwritten shards. Raise if a finished one differs from its input."""
        for number, group in itertools.groupby(pieces, self.shard_of):
            if number not in finished:
                yield from group
                continue
            first, last = _ends(group)
            edges = edges_of(
                self.encoder(Piece(first.source, first.start, first.start + 1)).digest(),
                self.encoder(Piece(last.source, last.stop - 1, last.stop)).digest(),
            )
            footer = finished[number]
            if (footer.edges, footer.entry.count) != (edges, last.stop - first.start):
                raise other_input(
                    self.transaction.output, f"other samples from number {first.start} on"
                )
            progress.count(footer.entry.count)

    def shard_of(self, piece: Piece) -> int:
        return piece.start // self.per_shard

    def write(self, blocks: Iterator[Block], progress: ProgressBar) -> None:
        """Write whole shards. Each is synced or uploaded while the next is being built."""
        storing: Future[None] | None = None
        try:
            for block in blocks:
                number = block.start // self.per_shard
                path = self.transaction.scratch_file(number)
                try:
                    self._build(path, block, blocks, progress)
                    if storing:
                        storing.result()
                except BaseException:
                    path.unlink(missing_ok=True)
                    raise
                storing = Executor(1).start(self.transaction.store, number, path)
        finally:
            wait([storing] if storing else [])  # also after an error, so that the shard is kept
        if storing:
            storing.result()

    def submit(
        self, pieces: Iterable[Piece], executor: futures.Executor, progress: ProgressBar
    ) -> None:
        """Give `executor` one task per shard, which reads the input and stores the shard."""
        running: Running = {}
        try:
            for _, group in itertools.groupby(pieces, self.shard_of):
                first, last = _ends(group)
                start, stop = first.start, last.stop
                task = pickled((self, Piece(first.source.narrow(start, stop), start, stop)))
                running[executor.submit(_run, task)] = start, stop, len(task)
                while len(running) > _MAX_TASKS or _bytes(running) > _MAX_TASK_BYTES:
                    _collect(running, progress)
            while running:
                _collect(running, progress)
        finally:
            for future in running:
                future.cancel()

    def _build(
        self, path: Path, first: Block, rest: Iterator[Block], progress: ProgressBar
    ) -> None:
        def one_shard() -> Iterator[Block]:
            count = 0
            for block in itertools.chain([first], rest):
                yield block
                progress.count(block.count)
                progress.warn(block.warnings)
                count += block.count
                if count == self.per_shard:
                    return

        build_shard(path, self.encoder.schema, one_shard(), self.largest)


def _ends(pieces: Iterator[Piece]) -> tuple[Piece, Piece]:
    first = next(pieces)
    return first, deque(itertools.chain([first], pieces), maxlen=1)[0]


def _run(task: bytes) -> set[str]:
    """Write one shard in an executor, and return its warnings for the main process to show."""
    writer, whole = pickle.loads(task)
    starts = range(whole.start, whole.stop, writer.per_piece)
    pieces = (Piece(whole.source, n, min(n + writer.per_piece, whole.stop)) for n in starts)
    writer.write(map(writer.encoder, pieces), progress := ProgressBar(quiet=True))
    return progress.warned


def _bytes(running: Running) -> int:
    return sum(size for _, _, size in running.values())


def _collect(running: Running, progress: ProgressBar) -> None:
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        start, stop, _ = running.pop(future)
        try:
            progress.warn(future.result())
        except (PipeError, OSError):
            raise
        except Exception as error:
            raise PipeError(
                f"the task for samples {start} to {stop - 1} failed ({type(error).__name__}: "
                f"{error}). The same {call_or_command()} goes on from the finished shards."
            ) from error
        progress.count(stop - start)
