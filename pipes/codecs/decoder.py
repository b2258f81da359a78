"""The protocol that all decoders share: the built-in ones, and those that users write."""

import errno
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.collate import to_tensor
from ..core.field import UNKNOWN, FieldSpec
from ..errors import DataError, PipeError
from ..storage.source import Source, as_source

Out = NDArray[Any] | None
Spec = FieldSpec | Mapping[str, FieldSpec]
"""Describes one array, or a dict of arrays."""


class Decoder(ABC):
    """Turns the stored value of one field into the value that training needs.

    Write `decode`, and set the attributes that apply. A decoder must keep no state between calls,
    since several threads may call it at once.

    Attributes:
        spec: What the results are: a `FieldSpec`, or a dict of them if each result is a dict. If
            all dtypes and shapes are given, results are decoded straight into the batch's memory.
        releases_gil: Whether most of the work is done without the GIL, so that threads help.
        channels_last: Whether `decode` makes pixels as (..., H, W, C). Callers then get a
            (..., C, H, W) tensor on that memory. `spec` has the shape that `decode` makes. Arrays
            with fewer than three axes keep their shape.
        as_tensors: Whether callers get tensors in place of arrays. `channels_last` implies it.
        zero_copy: Whether `decode` also takes bytes as a read-only uint8 array, which saves a
            copy. The result must not be a view of that array.
        seeks: Whether `decode` takes bytes as a `Source`: a seekable file, of which only the
            parts that it reads are fetched.
        is_random: Whether the result depends on the key.
        functions: The user's functions that `decode` calls. Checkpoints compare their arguments.

    >>> import shardpipes as sp
    >>> class Excerpt(Decoder):
    ...     "Four bytes from a random place."
    ...     spec = FieldSpec(np.dtype("uint8"), (4,))
    ...     def decode(self, source, key, out=None):
    ...         start = np.random.default_rng(key).integers(len(source) - 3)
    ...         out[:] = np.frombuffer(source, np.uint8, 4, start)
    ...         return out
    >>> samples = sp.from_iterable([{"sound": bytes(range(100))}] * 8)
    >>> samples.decode({"sound": Excerpt()}).batch(8).peek()["sound"].shape
    torch.Size([8, 4])
    """

    spec: Spec = UNKNOWN
    releases_gil: ClassVar[bool] = False
    channels_last: ClassVar[bool] = False
    as_tensors: ClassVar[bool] = False
    zero_copy: ClassVar[bool] = False
    seeks: ClassVar[bool] = False
    is_random: bool = True
    functions: Sequence[Any] = ()
    measures: Mapping[str | None, Callable[[NDArray[Any]], NDArray[Any]]] = MappingProxyType({})
    """Maps the key of a `Measure` to a function that adapts the measure to this decoder.

    The function converts the measure's results for stored values to those for decoded values.
    """

    @abstractmethod
    def decode(self, source: Any, key: int, out: Any = None) -> Any:
        """Decode one value. Raise `DataError` if it is bad.

        Args:
            source: The field's value, such as the bytes of a file.
            key: A 64-bit number, from which all randomness must come. The fields of one sample
                get the same key.
            out: Memory for the result, if `spec` gives all dtypes and shapes: an array, or a dict
                of arrays. Fill it and return it, or return other such arrays, which are copied.

        >>> import shardpipes as sp
        >>> sp.Array("uint8").decode(b"ab", key=0)
        array([97, 98], dtype=uint8)
        """

    def __call__(self, source: Any, key: int | None = None) -> Any:
        """Decode one value outside a pipe.

        Args:
            source: The value to decode.
            key: Equal keys give equal results. By default one is drawn from torch's global
                generator, as torchvision's transforms draw.

        >>> import shardpipes as sp
        >>> crop, pixels = sp.RandomResizedCrop(8), np.arange(256, dtype=np.uint8).reshape(16, 16)
        >>> crop(pixels, key=7).equal(crop(pixels, key=7))
        True
        """
        source = open_media(source) if self.seeks else source
        out = allocate(self.spec_for(source), np.empty)
        result = checked(source, self.decode, source, key_for(self, key), out)
        return present(self, filled(out, result))

    def spec_for(self, source: Any) -> Spec:
        """Return the spec of the result for one value. Override it if some do not fit `spec`.

        >>> import shardpipes as sp
        >>> sp.Resize((4, 6)).spec_for(b"a file").shape
        (4, 6, 3)
        """
        return self.spec

    def at(self, epoch: int) -> "Decoder":
        """Return the decoder for one iteration of `epoch`. By default it is this one.

        >>> import shardpipes as sp
        >>> sp.Resize(8).at(epoch=3)
        Resize(8)
        """
        return self

    def is_quick(self, source: Any) -> bool:
        """Whether values like `source` take so little time that threads would only cost more.

        >>> import shardpipes as sp
        >>> sp.Resize(8).is_quick(bytes(50_000))
        False
        """
        return False

    def prepare(self, source: Any, key: int) -> Callable[[Any], Any]:
        """Split `decode` in two halves: `prepare(source, key)(out)`. Only the second may fail.

        Few decoders need to override this. One that does puts its Python work in the first half.
        That work is then done for several values in a row, while the interpreter is still in the
        processor's caches.

        >>> import shardpipes as sp
        >>> sp.Array("uint8").prepare(b"ab", key=0)(None)
        array([97, 98], dtype=uint8)
        """
        return functools.partial(self.decode, source, key)


def key_for(decoder: Decoder, key: int | None) -> int:
    """Return `key`, or for a random decoder without one, a number from torch's global generator."""
    if key is not None:
        return key
    return int(torch.randint(2**63 - 1, (), device="cpu")) if decoder.is_random else 0


def is_complete(spec: Spec) -> bool:
    """Whether `spec` gives every dtype and shape, so that memory can be allocated for a result."""
    if isinstance(spec, FieldSpec):
        return spec.dtype is not None and spec.shape is not None
    return all(map(is_complete, spec.values()))


def allocate(spec: Spec, empty: Callable[..., Any], *counts: int) -> Any:
    """Allocate memory for results, with `counts` as leading axes. None if `spec` is incomplete."""
    if not is_complete(spec):
        return None
    if isinstance(spec, FieldSpec):
        return empty((*counts, *(spec.shape or ())), spec.dtype)
    return {name: allocate(part, empty, *counts) for name, part in spec.items()}


def present(decoder: Decoder, result: Any, batch_axes: int = 0) -> Any:
    """Convert a result of `decoder.decode`, or a batch of results, to what callers get."""
    if not (decoder.channels_last or decoder.as_tensors):
        return result
    if isinstance(result, dict):
        return {name: present(decoder, part, batch_axes) for name, part in result.items()}
    if not isinstance(result, np.ndarray):
        return result
    if decoder.channels_last and result.ndim - batch_axes >= 3:
        result = result.swapaxes(-1, -2).swapaxes(-2, -3)  # quicker than on the tensor
    return to_tensor(result)


def open_media(value: Any) -> Any:
    """Wrap a value with `as_source`. Also accept Hugging Face's `{"bytes": ..., "path": ...}`."""
    if (
        type(value) is not dict
        or not (value.get("bytes") or value.get("path"))
        or "bytes" not in value
    ):
        return as_source(value)
    source = as_source(value["bytes"] or Path(value["path"]))
    if isinstance(source, Source):
        source.name = value.get("path")
    return source


def checked(source: Any, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Call `fn`. If a read of `source` failed meanwhile, raise that error, whatever `fn` did."""
    if type(source) is not Source:
        return fn(*arguments)
    try:
        return fn(*arguments)
    except DataError as error:
        if source.name and source.name not in str(error):
            error.args = (f"{source.name}: {error}",)
        raise
    finally:
        source._raise_failure()


def filled(out: Any, result: Any) -> Any:
    """Copy `result` into `out` and return `out`. Without `out`, return `result`."""
    if out is None or result is out:
        return result
    if isinstance(out, dict):
        if not isinstance(result, Mapping) or result.keys() != out.keys():
            keys = list(result) if isinstance(result, Mapping) else type(result).__name__
            raise DataError(f"the decoder returned {keys}, but its spec says {list(out)}")
        return {name: filled(part, result[name]) for name, part in out.items()}
    array = np.asarray(result)
    if (array.dtype, array.shape) != (out.dtype, out.shape):
        found = "None" if result is None else f"{array.dtype} of shape {array.shape}"
        raise DataError(
            f"the decoder returned {found}, but its spec says {out.dtype} of shape {out.shape}"
        )
    out[...] = array
    return out


class BytesDecoder(Decoder):
    """A decoder with no randomness. It decodes a list of values, as in a window, to a list."""

    is_random = False

    @abstractmethod
    def load(self, data: Any) -> Any:
        """Decode the bytes of one value."""

    def decode(self, source: Any, key: int = 0, out: Out = None) -> Any:
        if isinstance(source, list) and is_encoded(source):
            return [self.load(part) for part in source]
        return self.load(source)


def is_encoded(value: Any, arrays: bool = False) -> bool:
    """Whether `value` is bytes, or a list of them. With `arrays`, uint8 arrays count too."""
    if isinstance(value, list):
        return bool(value) and all(is_encoded(part, arrays) for part in value)
    if isinstance(value, np.ndarray):
        return arrays and value.dtype == np.uint8
    return isinstance(value, bytes | bytearray | memoryview)


_NOT_THE_DATA = (MemoryError, torch.OutOfMemoryError, ImportError, NameError, SystemError)
_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)
# torch, OpenCV, libjpeg, Pillow and Python's threads report exhaustion only in their messages.
_EXHAUSTED_TEXTS = (
    "can't allocate memory",
    "insufficient memory",
    "out of memory",
    "can't start new thread",
)


def is_bad_data(error: BaseException) -> bool:
    """Whether a decoder's error can be the fault of the value, and not of the code or machine.

    Libraries raise nearly every type of error for a damaged file, so only a few are ruled out.
    """
    if isinstance(error, PipeError):
        return isinstance(error, DataError)
    if isinstance(error, _NOT_THE_DATA) or getattr(error, "errno", None) in _EXHAUSTED:
        return False
    return not any(text in str(error).lower() for text in _EXHAUSTED_TEXTS)
