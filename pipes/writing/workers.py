"""A pool of processes that gives results in order, holds few at a time, and notices a crash.

`ProcessPoolExecutor` cannot tell which task killed a worker, and hangs if one dies while sending.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch
from PIL import Image

from .._util.wording import call_or_command
from ..core.collate import to_array, to_tensor
from ..errors import PipeError, UsageError
from ..storage.secret import sending_secrets
from .encoding import SampleNumber
from .images import reduce_image
from .inputs import IndexedSource, Piece, StreamSource

T = TypeVar("T")

_POLL_SECONDS = 1.0  # a dead worker's own children may keep its pipe open


@contextlib.contextmanager
def worker_map(
    fn: Callable[[Piece, SampleNumber], T],
    source: IndexedSource | StreamSource | None,
    workers: int,
) -> Iterator[Callable[[Iterable[Piece]], Iterator[T]]]:
    """Provide a function that maps `fn` over pieces, on `workers` processes or in this one."""
    if not workers:
        yield lambda pieces: (fn(piece, SampleNumber()) for piece in pieces)
        return
    pool = _ProcessPool(source if isinstance(source, IndexedSource) else None)
    try:
        pool.start(fn, workers)
        yield pool.map
    finally:
        pool.stop()


class _ProcessPool:
    """Worker processes that each hold the source, unless its pieces carry their own samples."""

    def __init__(self, source: IndexedSource | None) -> None:
        self._source = source
        self._workers: list[_Worker] = []

    def start(self, fn: Callable[[Piece, SampleNumber], Any], count: int) -> None:
        chosen = multiprocessing.get_start_method(allow_none=True)
        method = chosen or multiprocessing.get_all_start_methods()[0]
        work = (fn, self._source) if method == "fork" else pickled((fn, self._source))
        for _ in range(count):
            self._workers.append(_Worker(method, work, [w.pipe for w in self._workers]))

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def map(self, pieces: Iterable[Piece]) -> Iterator[Any]:
        """Yield the result for each piece, in order. Errors are raised in order too."""
        waiting = iter(pieces)
        idle, busy = list(self._workers), dict[_Worker, int]()
        results: dict[int, Any] = {}
        sent = given = 0
        while True:
            # Send one piece per worker: a second could fill its pipe while it sends a result.
            while idle and sent - given < 2 * len(self._workers):
                try:
                    piece = next(waiting, None)
                    if piece is None:
                        break
                    idle[-1].send(None if piece.source is self._source else piece.source, piece)
                    busy[idle.pop()] = sent
                except PipeError as error:
                    results[sent], waiting = error, iter(())
                sent += 1
            if given == sent:
                return
            if given in results:
                result = results.pop(given)
                if isinstance(result, Exception):
                    raise result
                given += 1
                yield result
                continue
            ready = wait([worker.pipe for worker in busy], _POLL_SECONDS)
            for worker in [w for w in busy if w.pipe in ready or not w.process.is_alive()]:
                result = results[busy.pop(worker)] = worker.receive()
                if isinstance(result, Exception):
                    waiting = iter(())
                idle.append(worker)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Image.Image):
            return reduce_image(value)
        if isinstance(value, torch.Tensor) and not value.requires_grad:
            # torch's pickle is slow, differs each time, and stores a view's whole storage.
            with contextlib.suppress(TypeError, RuntimeError):  # numpy cannot hold every tensor
                axes = np.argsort(value.stride(), kind="stable")[::-1]  # keeps channels last
                return _tensor, (to_array(value).transpose(axes), axes, type(value), vars(value))
        return super().reducer_override(value)


def _tensor(
    array: Any, axes: Any, kind: type[torch.Tensor], attributes: dict[str, Any]
) -> torch.Tensor:
    tensor: torch.Tensor = to_tensor(array.transpose(np.argsort(axes))).as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def dumps(value: Any, buffers: list[pickle.PickleBuffer] | None = None) -> bytes:
    """Pickle a value, supporting lambdas and keeping the files of PIL images."""
    file = io.BytesIO()
    with sending_secrets():
        _Pickler(file, 5, None if buffers is None else buffers.append).dump(value)
    return file.getvalue()


def pickled(work: Any) -> bytes:
    try:
        return dumps(work)
    except Exception as error:
        raise UsageError(
            f"the samples or encoders cannot be sent to another process ({error}). Open files and "
            "connections inside __getitem__, or write without workers and executor."
        ) from error


class _Worker:
    def __init__(self, method: str, work: Any, others: list[Connection]) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self._current = context.RawValue(ctypes.c_int64)
        # A forked child closes our ends of the pipes, so that it notices if we are killed.
        ours = [*others, self.pipe] if method == "fork" else []
        self.process = context.Process(
            target=_serve, args=(work, theirs, ours, self._current), daemon=True
        )
        with theirs:
            self.process.start()

    def send(self, source: IndexedSource | None, piece: Piece) -> None:
        self._current.value = piece.start
        with contextlib.suppress(OSError):  # `receive` will report its death
            self.pipe.send_bytes(pickled((source, piece.start, piece.stop)))

    def receive(self) -> Any:
        """Return the worker's result, or an error if the worker failed or died."""
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return _receive(self.pipe)
        self.process.join(_POLL_SECONDS)
        code = self.process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return PipeError(
            f"a worker died at sample {self._current.value} ({cause}), perhaps out of memory. "
            f"The same {call_or_command()} goes on from the finished shards."
        )

    def stop(self) -> None:
        self.pipe.close()
        self.process.kill()
        self.process.join()


def _serve(work: Any, pipe: Connection, others: list[Connection], current: SampleNumber) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and stops us
    for other in others:
        other.close()
    torch.set_num_threads(1)
    fn, held = pickle.loads(work) if isinstance(work, bytes) else work
    with contextlib.suppress(EOFError, OSError):
        while True:
            source, start, stop = pickle.loads(pipe.recv_bytes())
            try:
                _send(pipe, fn(Piece(source or held, start, stop), current))
            except PipeError as error:
                error.add_note(f"In the worker:\n{traceback.format_exc()}")
                _send(pipe, error)


def _send(pipe: Connection, result: Any) -> None:
    """Send a result with its arrays outside the pickle, which saves two copies at each end."""
    buffers: list[pickle.PickleBuffer] = []
    head = dumps(result, buffers)
    pipe.send((head, [len(buffer.raw()) for buffer in buffers]))
    for buffer in buffers:
        rest = buffer.raw()
        while rest:
            rest = rest[os.write(pipe.fileno(), rest) :]


def _receive(pipe: Connection) -> Any:
    head, sizes = pipe.recv()
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    for rest in buffers:
        while rest:
            if not (count := os.readv(pipe.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
    return pickle.loads(head, buffers=buffers)
