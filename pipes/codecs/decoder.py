"""The protocol that all decoders share: the built-in ones, and those that users write."""

import errno
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.collate import to_tensor
from ..core.field import UNKNOWN, FieldSpec
from ..errors import DataError, PipeError
from ..storage.source import Source, as_source

Out = NDArray[Any] | None


class Decoder(ABC):
    """Turns the stored value of one field into the value that training needs.

    Write `decode`, and set the attributes that apply. A decoder must keep no state between calls,
    since several threads may call it at once.

    Attributes:
        spec: What the results are. If it has a dtype and a shape, each result is decoded
            straight into the batch's memory.
        releases_gil: Whether most of the work is done without the GIL, so that threads help.
        channels_last: Whether `decode` makes pixels as (..., H, W, C). Callers then get a
            (..., C, H, W) tensor on that memory. `spec.shape` is the shape that `decode` makes.
        zero_copy: Whether `decode` also takes bytes as a read-only uint8 array, which saves a
            copy. The result must not be a view of that array.
        seeks: Whether `decode` takes bytes as a `Source`: a seekable file, of which only the
            parts that it reads are fetched.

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

    spec: FieldSpec = UNKNOWN
    releases_gil: ClassVar[bool] = False
    channels_last: ClassVar[bool] = False
    zero_copy: ClassVar[bool] = False
    seeks: ClassVar[bool] = False
    _is_random: ClassVar[bool] = True

    @abstractmethod
    def decode(self, source: Any, key: int, out: Out = None) -> Any:
        """Decode one value. Raise `DataError` if it is bad.

        Args:
            source: The field's value, such as the bytes of a file.
            key: A 64-bit number, from which all randomness must come. The fields of one sample
                get the same key.
            out: Memory for the result, if `spec` has a dtype and a shape. Fill it and return it,
                or return another such array, which is then copied.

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
        source = as_source(source) if self.seeks else source
        out = self._empty(np.empty, ()) if self._fits(source) else None
        return self._present(filled(out, checked(source, self.decode, source, self._key(key), out)))

    def prepare(self, source: Any, key: int) -> Callable[[Out], Any]:
        """`decode` in two halves: `prepare(source, key)(out)`. Only the second half may fail.

        Few decoders need to override this. One that does puts its Python work in the first half.
        That work is then done for several values in a row, while the interpreter is still in the
        processor's caches.

        >>> import shardpipes as sp
        >>> sp.Array("uint8").prepare(b"ab", key=0)(None)
        array([97, 98], dtype=uint8)
        """
        return functools.partial(self.decode, source, key)

    @property
    def _user_functions(self) -> list[Any]:
        """The user's own code inside this decoder, whose arguments its `repr` does not show."""
        return []

    def _key(self, key: int | None) -> int:
        if key is not None:
            return key
        # A decoder that draws nothing leaves the global generator as it is.
        return int(torch.randint(2**63 - 1, (), device="cpu")) if self._is_random else 0

    def _fits(self, source: Any) -> bool:
        """Whether the result for `source` has the dtype and the shape of `spec`."""
        return self.spec.dtype is not None and self.spec.shape is not None

    def _empty(self, allocate: Callable[..., Any], counts: tuple[int, ...]) -> Any:
        """Memory for results that fit, with `counts` as further axes in front."""
        return allocate((*counts, *(self.spec.shape or ())), self.spec.dtype)

    def _present(self, result: Any) -> Any:
        """What callers get for a result of `decode`, or for a batch of results."""
        return to_tensor(result).movedim(-1, -3) if self.channels_last else result


def checked(source: Any, fn: Callable[..., Any], *arguments: Any) -> Any:
    """Call `fn`. If a read of `source` failed meanwhile, that is the error, whatever `fn` did."""
    try:
        return fn(*arguments)
    finally:
        if type(source) is Source:
            source._raise_failure()


def filled(out: Out, result: Any) -> Any:
    """`result`, copied into `out` if there is one."""
    if out is None or result is out:
        return result
    array = np.asarray(result)
    if (array.dtype, array.shape) != (out.dtype, out.shape):
        found = "None" if result is None else f"{array.dtype} of shape {array.shape}"
        raise DataError(
            f"the decoder returned {found}, but its spec says {out.dtype} of shape {out.shape}"
        )
    out[...] = array
    return out


class BytesDecoder(Decoder):
    """A decoder with no randomness. A list of encoded values, as a window holds, gives a list."""

    _is_random = False

    @abstractmethod
    def _load(self, data: Any) -> Any: ...

    def decode(self, source: Any, key: int = 0, out: Out = None) -> Any:
        if isinstance(source, list) and is_encoded(source):
            return [self._load(part) for part in source]
        return self._load(source)


def is_encoded(value: Any, arrays: bool = False) -> bool:
    """Whether `value` is bytes, or a list of them. With `arrays`, uint8 arrays count too."""
    if isinstance(value, list):
        return bool(value) and all(is_encoded(part, arrays) for part in value)
    if isinstance(value, np.ndarray):
        return arrays and value.dtype == np.uint8
    return isinstance(value, bytes | bytearray | memoryview)


_NOT_THE_DATA = (MemoryError, torch.OutOfMemoryError, ImportError, NameError, SystemError)
_EXHAUSTED = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EDQUOT, errno.EAGAIN)
# torch, OpenCV, libjpeg, Pillow and Python's threads say so only in their messages.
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
