"""Finding the samples of a fixed chain by the value of one field."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._util.arrays import Ints, Keys, starts_of
from .._util.parts import PART, id_parts
from .._util.randomness import scramble
from ..core.dataset import Column, Measure
from ..core.lazy import MISSING
from ..core.plan import Context
from ..errors import DataError
from .fixed_input import length_of, read_at
from .node import Node
from .shared_plans import Arrays, shared_plan

_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_FACTORS = np.array([[1], [0xD6E8FEB86659FD93]], np.uint64)
_MOST_TWINS = 64  # most different keys expected to share the top bits of their hashes
_UNSHARED = 1 << 17
_NARROW = 1 << 26  # below this many keys, 32-bit checks still give 70 bits of hash in total


def hashes_of_keys(keys: NDArray[Any] | Sequence[Any]) -> NDArray[np.uint64]:
    """Give each key two hashes. A key that is None gets zeros, and matches nothing."""
    if isinstance(keys, np.ndarray) and keys.dtype.kind in "iu" and keys.ndim == 1:
        mixed = scramble(keys, 1)  # a bijection, so different integers never collide
        return np.stack([mixed, mixed], 1)
    values = keys.tolist() if isinstance(keys, np.ndarray) else keys
    if (kinds := set(map(type, values))) == {int} and max(map(abs, values)) < 2**63:
        return hashes_of_keys(np.array(values))
    if kinds == {str} and (text := "".join(values)).isascii():
        return _hashes_of_bytes(text.encode(), starts_of(list(map(len, values))))
    if kinds <= {str, bytes}:
        data = [v.encode(errors="surrogatepass") if type(v) is str else v for v in values]
        return _hashes_of_bytes(b"".join(data), starts_of(list(map(len, data))))
    plain: list[Any] = list(map(_plain, values))
    hashes = np.zeros((len(plain), 2), np.uint64)
    if texts := [n for n, key in enumerate(plain) if isinstance(key, str | bytes)]:
        hashes[texts] = hashes_of_keys([plain[n] for n in texts])
    if numbers := [n for n, key in enumerate(plain) if type(key) is int]:
        hashes[numbers] = hashes_of_keys(np.array([plain[n] % 2**64 for n in numbers], np.uint64))
    return hashes


def _hashes_of_bytes(data: Any, offsets: Ints) -> NDArray[np.uint64]:
    """Hash all keys together, eight bytes of each at a time."""
    padded = np.append(np.frombuffer(data, np.uint8), np.zeros(8, np.uint8))
    words = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
    rows, at, left = np.arange(len(offsets) - 1), offsets[:-1], np.diff(offsets)
    hashes, state = (
        np.empty((len(rows), 2), np.uint64),
        np.stack([scramble(left, n) for n in (2, 3)]),
    )
    while len(rows):
        word = words[at] & _LOW_BYTES.take(left, mode="clip")
        state = scramble(state + word * _FACTORS, 0)
        if (done := left <= 8).any():
            hashes[rows[done]] = state.T[done]
            rows, at, left, state = rows[~done], at[~done], left[~done], state[:, ~done]
        at, left = at + 8, left - 8
    return hashes


def _plain(key: Any) -> int | str | bytes | None:
    key = key.item() if isinstance(key, np.generic | torch.Tensor) and not key.ndim else key
    if key is MISSING or key is None or (isinstance(key, float) and np.isnan(key)):
        return None
    if isinstance(key, str | bytes):
        return str.__str__(key) if isinstance(key, str) else bytes(key)
    # pandas stores an integer column with nulls as floats.
    if isinstance(key, int | float) and -(2**63) <= key < 2**64 and key == int(key):
        return int(key)
    raise DataError(f"a key must be a text or an integer of 64 bits, not {key!r:.80}")


def _hash_column(column: Column, ids: Ints) -> NDArray[np.uint64]:
    flat = column.read_as_bytes(ids)
    return (
        _hashes_of_bytes(np.asarray(flat.values), flat.offsets)
        if flat
        else hashes_of_keys(column.read(ids))
    )


HASHES = Measure(_hash_column)


class KeyIndex:
    """An index from keys to positions. It takes 12 bytes a key, shared by a machine's processes.

    One sorted array holds each key's position under the top bits of its hash. Another holds more
    bits of each position's hash.

    Args:
        inputs: Gives values that change whenever the keys may have.
    """

    def __init__(self, chain: Node, name: str, inputs: Callable[[], Any]) -> None:
        self.chain, self.name, self.count = chain, name, length_of(chain)
        self._inputs = "key index 1", name, inputs() if self.count > _UNSHARED else None
        self._low = np.uint64((1 << self.count.bit_length()) - 1)
        self._check = np.uint32 if self.count < _NARROW else np.uint64
        _ = self._arrays

    def __getstate__(self) -> dict[str, Any]:
        """Omit a large index from the pickle. A spawned worker maps it from the cache."""
        return {n: v for n, v in vars(self).items() if n != "_arrays" or self.count <= _UNSHARED}

    @property
    def key_count(self) -> int:
        """How many samples have a key that is not None."""
        return len(self._arrays[1])

    def find(self, hashes: NDArray[np.uint64]) -> Ints:
        """Return the position of each key, or -1 if it is absent."""
        checks, order = self._arrays
        found = np.full(len(hashes), -1)
        tops = hashes[:, 0] & ~self._low
        asked = tops.argsort()  # searching in sorted order is several times faster
        asked = asked[hashes[asked, 0] != 0]
        slots = order.searchsorted(tops[asked])
        while len(asked):  # a few keys share their top bits with others
            entries = order.take(slots, mode="clip") if len(order) else ~tops[asked]
            near = (slots < len(order)) & (entries & ~self._low == tops[asked])
            asked, slots, at = asked[near], slots[near], (entries[near] & self._low).view(np.int64)
            same = checks[at] == hashes[asked, 1].astype(self._check)
            found[asked[same]] = at[same]
            asked, slots = asked[~same], slots[~same] + 1
        return found

    @cached_property
    def _arrays(self) -> list[NDArray[Any]]:
        return shared_plan(self.chain, self.count, self._inputs, self._make, _UNSHARED)

    def _make(self) -> Arrays:
        order, filled = np.empty(self.count, np.uint64), 0

        def checks() -> Iterator[NDArray[Any]]:
            nonlocal filled
            yield np.empty(0, self._check)
            for ids in id_parts(self.count):
                hashes = self.chain.scan(self.name, ids, HASHES)
                entries = (hashes[:, 0] & ~self._low | ids.view(np.uint64))[hashes[:, 0] != 0]
                order[filled : (filled := filled + len(entries))] = entries
                yield hashes[:, 1].astype(self._check)

        yield checks()
        order[:filled].sort()
        self._refuse_repeats(order[:filled])
        yield [order[:filled]]

    def _refuse_repeats(self, order: Keys) -> None:
        """Raise if a key occurs twice. Only entries with equal top bits need to be compared."""
        for start in range(0, len(order), PART):
            part = order[start : start + PART + _MOST_TWINS]
            twins = np.flatnonzero((part[1:] ^ part[:-1]) <= self._low)
            ids = np.unique(part[np.append(twins, twins + 1)] & self._low).view(np.int64)
            seen: dict[Any, int] = {}
            for at, key in zip(ids.tolist(), self.keys_at(ids), strict=True):
                plain = key.encode(errors="surrogatepass") if isinstance(key, str) else _plain(key)
                if (first := seen.setdefault(plain, at)) != at:
                    rows = self.chain.plan(Context()).select(np.array([first, at]))
                    raise DataError(
                        f"the key {self.name}={key!r:.80} is repeated: in {rows.origin(0)} and in "
                        f"{rows.origin(1)}. Keep one sample for each key, with where() or select()."
                    )

    def keys_at(self, ids: Ints) -> list[Any]:
        return read_at(self.chain, self.name, ids).tolist() if len(ids) else []
