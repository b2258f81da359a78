"""The fetcher process's queue of ranges to bring into the cache."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..._util.arrays import Range
from ..._util.executor import Executor
from ...errors import DataError, PipeError
from ..cache import key_of
from ..cache.space import is_full
from ..names import redact
from . import stores
from .objects import Object
from .retry import trust
from .segments import PIECE, cut

_THREADS = 48
_MAX_HINTS = 65_536


@dataclass(frozen=True)
class _Job:
    source: Object
    start: int
    stop: int
    owner: int = field(default=0, compare=False)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def place(self) -> tuple[Object, int]:
        return self.source, self.start // PIECE

    def is_beside(self, other: "_Job") -> bool:
        return self.source.listing == other.source.listing


_Queue = OrderedDict[_Job, None]


class Transfers:
    """The download queues. Ranges that a reader waits for come before hints."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._executor = Executor(_THREADS)
        self._urgent: _Queue = OrderedDict()
        self._hints: _Queue = OrderedDict()
        # Hints whose segments another thread or rank had locked.
        self._contested: _Queue = OrderedDict()
        self._places: dict[tuple[Object, int], dict[_Job, _Queue]] = {}
        self._owners: set[int] = set()

    def hint(self, source: Object, ranges: list[Range]) -> None:
        """Queue ranges that will be read later. If there are too many, drop the oldest."""
        with self._lock:
            self._owners.add(owner := threading.get_ident())
            for job in _jobs(source, ranges, owner):
                self._add(job, self._hints)
            while len(self._hints) > _MAX_HINTS:
                self._remove(next(iter(self._hints)))

    def request(self, source: Object, ranges: list[Range]) -> None:
        """Urgently queue ranges that are about to be read, and the hints that overlap them."""
        with self._lock:
            for wanted in _jobs(source, ranges):
                for job in self._promote(wanted):
                    self._add(job, self._urgent)

    def fetch(self, source: Object, start: int, stop: int) -> None:
        """Fetch a range into the cache, if it fits, and wait for that."""
        pieces = _jobs(source, [(start, stop)])
        self.request(source, [(piece.start, piece.stop) for piece in pieces[1:]])
        for piece in pieces:
            with self._lock:
                jobs = self._promote(piece)
            for job in jobs:
                _fill(job)
            _fill(piece, verify=True)

    def forget(self) -> None:
        """Drop the hints that came through this thread, whose reader has gone."""
        if (owner := threading.get_ident()) in self._owners:
            self._owners.remove(owner)
            self._drop(lambda job: job.owner == owner)

    def _drop(self, unwanted: Callable[[_Job], bool]) -> None:
        with self._lock:
            for job in filter(unwanted, [*self._urgent, *self._hints, *self._contested]):
                self._remove(job)

    def _promote(self, wanted: _Job) -> list[_Job]:
        """Dequeue and return the jobs that overlap `wanted`, plus `wanted` unless one covers it."""
        queued = self._places.get(wanted.place, ())
        jobs = [job for job in queued if job.start < wanted.stop and wanted.start < job.stop]
        for job in jobs:
            self._remove(job)
        covered = any(job.start <= wanted.start and wanted.stop <= job.stop for job in jobs)
        return jobs if covered else [*jobs, wanted]

    def _add(self, job: _Job, queue: _Queue) -> None:
        queued = self._places.setdefault(job.place, {})
        if job not in queued:
            queued[job], queue[job] = queue, None
            self._executor.start(self._run_next)

    def _remove(self, job: _Job) -> None:
        queued = self._places[job.place]
        del queued.pop(job)[job]
        if not queued:
            del self._places[job.place]

    def _take(self, job: _Job) -> _Job:
        """Take a job off its queue, joined with all that touch it, since requests are costly."""
        start, stop, queued = job.start, job.stop, self._places[job.place]
        while touching := [each for each in queued if each.start <= stop and start <= each.stop]:
            for each in touching:
                self._remove(each)
                start, stop = min(start, each.start), max(stop, each.stop)
        return replace(job, start=start, stop=stop)

    def _run_next(self) -> None:
        """Fetch the most urgent job. There may be none, since jobs are joined and dropped."""
        with self._lock:
            if not (queue := self._urgent or self._hints or self._contested):
                return
            job = self._take(next(iter(queue)))
        try:
            _fill(job, wait=queue is not self._hints)
        except BlockingIOError:
            # Requeue the job and move on. That keeps this thread busy, and spreads the ranks over
            # the queue.
            with self._lock:
                self._add(job, self._contested)
        except PipeError:
            # The read that needs these bytes will try again, and raise.
            self._drop(job.is_beside)


def _jobs(source: Object, ranges: list[Range], owner: int = 0) -> list[_Job]:
    return [_Job(source, *piece, owner) for run in ranges for piece in cut(*run, PIECE)]


def _fill(job: _Job, *, wait: bool = True, verify: bool = False) -> None:
    if job.size >= job.source.cache.limit:
        return
    try:
        source = resolve(job.source)
        segments = source.segments()
        with segments.claim(job.start, job.stop, wait=wait) as claim:
            for start, stop in segments.gaps(claim, job.start, job.stop, verify=verify):
                if segments.allocate(claim, start, stop):
                    store = functools.partial(segments.write, claim)
                    stores.download(source, start, stop, store)
    except BlockingIOError:
        raise
    except OSError as error:
        if not is_full(error):
            raise job.source.cache.unusable(error) from error
        job.source.cache.shrink()  # meanwhile the reader bypasses the cache


@functools.lru_cache(16_384)
def resolve(source: Object) -> Object:
    """Add the version to `source`. Only one process of the machine asks the server."""
    if source.version is not None:
        return source

    def ask() -> str | None:
        trust(source.url)
        facts = stores.stat(source.url, source.options)
        if facts is None or facts[0] != source.size:
            found = f"has {facts[0]} bytes" if facts else "was not found (404)"
            raise DataError(
                f"{redact(source.url)} {found}, but its manifest lists it with {source.size} "
                "bytes. Restore it from a copy."
            )
        return facts[1]

    key = key_of("version", source.url, source.size, source.listing)
    return replace(source, version=source.cache.note(key, ask))
