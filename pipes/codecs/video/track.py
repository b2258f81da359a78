"""A video's frames by number: when each is shown, and how to decode just those that are wanted."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..._util.arrays import Ints
from ...errors import DataError
from ...storage.source import Source
from . import containers, mp4
from .containers import REENCODE, as_data_errors, check_frame, pyav
from .packets import Packets
from .scan import scan

_ONE_FRAME_A_PACKET = ("h264", "hevc", "libdav1d", "vp8", "vp9", "prores", "ffv1", "mjpeg")
_INTRA = 1
_READ_BYTES = 4 << 20
_CACHE_BYTES = 32 << 20  # in each of two generations
_TRACK_BYTES, _PACKET_BYTES = 4096, 50


class Track:
    """The index of one video. It holds nothing of FFmpeg's, so threads and forks may share it."""

    def __init__(self, source: Source, max_pixels: int) -> None:
        container = containers.container_of(source)
        packets = container == "mov" and mp4.read_tables(source)
        self.packets = packets = packets or scan(source, container, max_pixels)
        self._max_pixels, self._left_out, self._is_from_start = max_pixels, 0, True
        check_frame(packets.coding.height, packets.coding.width, max_pixels)
        if packets.size.sum() > 2 * source.size:  # an edit list may show a part twice
            raise DataError("the video's index is damaged: its frames overlap. Restore it.")
        shown = np.flatnonzero(packets.is_shown)
        self._order = shown[packets.pts[shown].argsort(kind="stable")]
        pts, keys = packets.pts[self._order], np.flatnonzero(packets.is_key)
        if len(pts) and (container == "avi" or not _is_regular(packets, pts)):
            self._order, intra = self._decoded_order(source)
            # Xvid also marks packed frames' placeholders as keyframes.
            keys = np.intersect1d(keys, intra)
            pts = np.sort(packets.pts[self._order])
        if not len(pts):
            raise DataError("the video has no frames")
        self.times = pts * float(packets.time_base)
        """When each frame is shown, in seconds on the file's clock."""
        self._frame_of = np.full(len(packets.pts), -1)
        self._frame_of[self._order] = np.arange(len(pts))
        # A keyframe can start the decoding of the frames that are shown from it on. Frames that are
        # shown before it need an earlier keyframe.
        self._keys = np.union1d(keys, [0])
        own = np.where(self._frame_of < 0, len(pts), self._frame_of)
        own = np.where(own == len(pts), np.minimum.accumulate(own[::-1])[::-1], own)
        self._serves = np.maximum.accumulate(np.where(self._keys > 0, own[self._keys], 0))

    def __len__(self) -> int:
        return len(self.times)

    def nearest(self, times: Any) -> Ints:
        """Return the numbers of the frames that are shown closest to `times`."""
        after = np.minimum(self.times.searchsorted(times), len(self) - 1)
        before = np.maximum(after - 1, 0)
        is_later = times - self.times[before] > self.times[after] - times
        numbers: Ints = np.where(is_later, after, before)
        return numbers

    def extents(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return the offset and size of the bytes that each of these frames needs."""
        first, last = self._keys[self._keys_of(numbers)], self._order[numbers]
        offset = self.packets.offset
        return offset[first], offset[last] + self.packets.size[last] - offset[first]

    def part(self, start: float, stop: float) -> Track:
        """Return an index of only the frames nearest to the times from `start` to `stop`."""
        low, high = self.nearest(np.array([start, stop])).tolist()
        numbers, part = np.arange(low, high + 1), copy.copy(self)
        keys = self._keys_of(numbers)
        keys = np.arange(max(0, keys.min() - 1), keys.max() + 1)
        held = np.arange(self._keys[keys[0]], self._order[numbers].max() + 1)
        arrays = {n: v[held] for n, v in vars(self.packets).items() if isinstance(v, np.ndarray)}
        part.packets, part._left_out = replace(self.packets, **arrays), low  # type: ignore[arg-type]
        part.times, part._order = self.times[numbers], self._order[numbers] - held[0]
        part._frame_of = np.where(self._frame_of[held] > high, -1, self._frame_of[held] - low)
        part._keys, part._serves = self._keys[keys] - held[0], self._serves[keys] - low
        part._is_from_start = not held[0]
        return part

    def _keys_of(self, numbers: Ints) -> Ints:
        """Find the keyframe from which each frame is decoded."""
        by_time = self._serves.searchsorted(numbers, "right")
        return np.minimum(by_time, self._keys.searchsorted(self._order[numbers], "right")) - 1

    def decode(self, source: Source, numbers: Ints) -> Iterator[tuple[int, Any]]:
        """Yield (number, frame) for each of `numbers`, which must be ascending and distinct."""
        packets, keys = self._order[numbers], self._keys_of(numbers)
        # Start a new run only where the next needed keyframe is beyond the packets decoded so far.
        reach = np.maximum.accumulate(packets)
        starts = [0, *(np.flatnonzero(self._keys[keys[1:]] > reach[:-1] + 1) + 1).tolist()]
        with as_data_errors():
            decoder = self._decoder()
            for start, stop in zip(starts, [*starts[1:], len(numbers)], strict=True):
                yield from self._run(decoder, source, keys.item(start), numbers[start:stop])

    def _run(
        self, decoder: Any, source: Source, key: int, numbers: Ints
    ) -> Iterator[tuple[int, Any]]:
        waiting, wanted = numbers.tolist()[::-1], set(self._order[numbers].tolist())
        # An index may list false keyframes, as in a gradually refreshed video. Then try earlier
        # ones.
        for back in sorted({0, key, *(1 << n for n in range(key.bit_length()))}):
            first, latest = self._keys.item(key - back), -1
            is_sound = first == 0 and self._is_from_start
            try:
                for frame in self._frames(decoder, source, range(first, max(wanted) + 1), wanted):
                    number = self._frame_of.item(frame.pts)
                    if not is_sound and number <= waiting[-1]:
                        is_sound = self.packets.is_key[frame.pts] and _stands_alone(frame)
                    if not is_sound and number >= waiting[-1]:
                        break
                    if is_sound and frame.is_corrupt and not self._leads(frame.pts, key - back):
                        raise _damaged(self._left_out + numbers.item(-1))
                    if 0 <= number <= latest:
                        raise DataError(f"its frames are not in order of time. {REENCODE}")
                    latest = max(latest, number)
                    if waiting and number == waiting[-1]:
                        yield waiting.pop(), frame
            except pyav().FFmpegError:
                if is_sound or back == key:
                    raise
            if not waiting:
                return
            if is_sound:
                raise _damaged(self._left_out + waiting[-1])
        raise DataError(f"it has no true keyframe near the frames that are wanted. {REENCODE}")

    def _leads(self, packet: int, key: int) -> bool:
        """Whether a frame is shown before this keyframe, and so may refer to what came earlier."""
        if self._frame_of[packet] < 0:
            return bool(self.packets.pts[packet] < self.packets.pts[self._keys[key]])
        return bool(self._frame_of[packet] < self._serves[key])

    def _decoded_order(self, source: Source) -> tuple[Ints, Ints]:
        """Decode the whole video. Return each frame's packet in display order, and the keyframes.

        The keyframes are the packets whose frames really decode alone.
        """
        everything = range(len(self.packets.pts))
        with as_data_errors():
            frames = self._frames(self._decoder(), source, everything, everything)
            rows = ((frame.pts, _stands_alone(frame)) for frame in frames)
            order, is_intra = np.fromiter(rows, np.dtype((np.int64, 2))).T
        if len(np.unique(order)) < len(order):
            raise DataError(f"its frames cannot be told apart. {REENCODE}")
        return order[self.packets.is_shown[order]], order[is_intra > 0]

    def _decoder(self) -> Any:
        coding = self.packets.coding
        decoder = pyav().CodecContext.create(coding.codec, "r")
        decoder.thread_count, decoder.options = 1, containers.decoder_options(self._max_pixels)
        # Without "strict", FFmpeg guesses how far frames are reordered, and drops some.
        if coding.codec == "h264":
            decoder.options["strict"] = "1"
        decoder.height, decoder.width = coding.height, coding.width
        decoder.colorspace, decoder.color_range = coding.colorspace, coding.color_range
        if coding.extradata:
            decoder.extradata = coding.extradata
        if coding.tag:
            decoder.codec_tag = coding.tag
        return decoder

    def _frames(
        self, decoder: Any, source: Source, run: range, wanted: Container[int]
    ) -> Iterator[Any]:
        """Decode a run of packets. Each frame has the number of its packet as its `pts`."""
        coding, new_packet = self.packets.coding, pyav().Packet
        # In HEVC with temporal layers, a higher layer may refer to a "non-reference" frame.
        is_flat = coding.codec == "hevc" and int.from_bytes(coding.extradata[21:22]) & 56 == 8
        may_skip = coding.codec == "h264" or is_flat
        if decoder.is_open:
            decoder.flush_buffers()
        for number, data in self._read(source, run):
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            packet = new_packet(len(data))  # decoders read past the end, so FFmpeg must pad it
            packet.update(data)
            packet.pts = number
            yield from self._checked(decoder.decode(packet), run)
        yield from self._checked(decoder.decode(None), run)

    def _checked(self, frames: list[Any], run: range) -> list[Any]:
        for frame in frames:
            check_frame(frame.height, frame.width, self._max_pixels)
            if frame.pts is None or frame.pts not in run:
                raise DataError(f"its frames cannot be told apart. {REENCODE}")
        return frames

    def _read(self, source: Source, run: range) -> Iterator[tuple[int, memoryview]]:
        """Yield the non-empty packets of `run`, fetched a few megabytes at a time."""
        offsets, sizes = (
            each[run.start : run.stop] for each in (self.packets.offset, self.packets.size)
        )
        end, start, data = int((offsets + sizes).max()), 0, memoryview(b"")
        for number, offset, size in zip(run, offsets.tolist(), sizes.tolist(), strict=True):
            if not start <= offset <= start + len(data) - size:
                start, length = offset, max(size, min(end - offset, _READ_BYTES))
                source.prefetch(start, length)
                data = source.read_at(start, length).data
            if size:
                yield number, data[offset - start : offset - start + size]


def _stands_alone(frame: Any) -> bool:
    return bool(frame.key_frame or frame.pict_type == _INTRA)


def _damaged(frame: int) -> DataError:
    return DataError(f"the video is damaged at or before frame {frame}. Restore it from a copy.")


def _is_regular(packets: Packets, pts: Ints) -> bool:
    """Whether the timestamps alone tell which frames a plain decode gives, and in which order."""
    starts_well = packets.is_key[0] and packets.pts[0] <= pts[0]
    distinct = packets.size.all() and (pts[1:] > pts[:-1]).all()
    return bool(packets.coding.codec in _ONE_FRAME_A_PACKET and starts_well and distinct)


class _Recent:
    """A cache of this process's recent tracks. It has no lock, which a fork could inherit held."""

    def __init__(self, make: Callable[..., Track]) -> None:
        self._make = make
        self._new: dict[Hashable, Track] = {}
        self._old: dict[Hashable, Track] = {}
        self._bytes = 0

    def __call__(self, source: Source, *arguments: Hashable) -> Track:
        if (identity := source.identity) is None:
            return self._make(source, *arguments)
        key = identity, arguments
        if (track := self._new.get(key)) is None:
            track = self._old.get(key) or self._make(source, *arguments)
            source._raise_failure()
            if self._bytes > _CACHE_BYTES:
                self._old, self._new, self._bytes = self._new, {}, 0
            self._new[key] = track
            self._bytes += _TRACK_BYTES + _PACKET_BYTES * len(track.packets.pts)
        return track


track_of = _Recent(Track)
part_of = _Recent(lambda source, max_pixels, span: track_of(source, max_pixels).part(*span))
"""A separate cache, so that short parts of many files are not indexed again and again."""
