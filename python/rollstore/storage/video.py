"""Groups of video packets, and PyAV's decoders and encoders for them. `docs/format.md` has a group's bytes."""

from __future__ import annotations

import io
import itertools
import json
import os
import re
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import IO, Any, NamedTuple

import numpy as np

from rollstore import _core, system
from rollstore.arrays import Array
from rollstore.errors import FormatError
from rollstore.extras import require

av = require("av", "video")
os.environ.setdefault("SVT_LOG", "1")  # Or that encoder prints its settings for each extent.
system.register_at_fork(**_core.fork_hooks())

_HEAD = struct.Struct("<8sII")
_DECODERS = {"av1": "libdav1d", "h264": "h264", "hevc": "hevc", "mpeg4": "mpeg4"}
_ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265", "mpeg4": "mpeg4"}
# LeRobot asks for a PyAV from before this option.
_ONE_THREAD = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
_LEAST_SIDE = 64  # SVT-AV1's.
_REORDERED = 2  # The most frames by which x264 and x265 show one sooner than they decode it.
# For a NAL unit: the shift and mask that give its type, the types of an IDR picture's slices, and those of later ones.
_NAL_TYPES = {"h264": (0, 0x1F, {5}, {1, 5}), "hevc": (1, 0x3F, {19, 20}, {0, 1, 19, 20})}
_SEQUENCE_HEADER = re.compile(rb"\x0a[\x01-\x7f]")  # The type of that AV1 unit, and its size.


class Group(NamedTuple):
    """Packets that decode by themselves, in decoding order, each with its frame's place after the keyframe's."""

    codec: str
    extradata: bytes
    packets: list[tuple[int, bytes]]

    def pack(self) -> bytes:
        table = [number for frame, packet in self.packets for number in (frame, len(packet))]
        head = _HEAD.pack(self.codec.encode(), len(self.extradata), len(self.packets))
        return b"".join([head, struct.pack(f"<{len(table)}i", *table), self.extradata, *(p for _, p in self.packets)])

    @classmethod
    def unpack(cls, packed: bytes) -> Group:
        try:
            codec, size, count = _HEAD.unpack_from(packed)
            table = struct.unpack_from(f"<{2 * count}i", packed, _HEAD.size)
        except struct.error:
            raise FormatError("its group is cut short") from None
        start, packets = _HEAD.size + 8 * count + size, []
        name, extradata = codec.rstrip(b"\0").decode("latin-1"), packed[start - size : start]
        for frame, length in zip(table[::2], table[1::2], strict=True):
            packets.append((frame, packed[start : start + length]))
            start += length
        if name not in _DECODERS or start != len(packed) or min(table[1::2], default=0) <= 0:
            raise FormatError("its group is malformed")
        return cls(name, extradata, packets)


def _sharing_key(group: Group) -> tuple[str, bytes, bytes] | None:
    """Groups with the same key can share a decoder. With None, a group needs a new one, which no other may use.

    Flushing drops a decoder's pictures. It keeps the headers that came in packets, and how far it has seen frames
    reordered. And it makes a picture that lacks its references from whatever its buffers held.
    """
    if any(frame != place for place, (frame, _) in enumerate(group.packets)):
        return None
    keyframe = group.packets[0][1]
    if group.codec == "av1" and _SEQUENCE_HEADER.match(keyframe):
        return group.codec, group.extradata, keyframe[: 2 + keyframe[1]]
    if group.codec in _NAL_TYPES and _has_only_slices(group):
        return group.codec, group.extradata, b""
    return None


def _has_only_slices(group: Group) -> bool:
    """Whether its packets have nothing but an IDR picture's slices, and then other pictures'."""
    shift, mask, allowed, later = _NAL_TYPES[group.codec]
    for _, packet in group.packets:
        start = 0
        while start + 4 < len(packet) and (packet[start + 4] >> shift & mask) in allowed:
            start += 4 + int.from_bytes(packet[start : start + 4], "big")
        if start != len(packet):
            return False
        allowed = later
    return True


class _Decoder:
    """Opening one takes as long as a small frame, so they are used again where that cannot change a pixel."""

    idle: deque[_Decoder] = deque(maxlen=64)  # noqa: RUF012

    def __init__(self, group: Group, key: object) -> None:
        self._key, self._converter = key, av.video.reformatter.VideoReformatter()
        # The frames before an open group's keyframe miss their references, which is no error.
        is_strict = all(frame >= 0 for frame, _ in group.packets)
        self._context = av.CodecContext.create(_DECODERS[group.codec], "r")
        self._context.thread_count, self._context.options = 1, {"err_detect": "explode"} if is_strict else {}
        self._context.extradata = group.extradata or None

    @classmethod
    def take(cls, group: Group) -> _Decoder:
        key = _sharing_key(group)
        for decoder in reversed(cls.idle.copy()):
            if decoder._key == key:
                with suppress(ValueError):  # Another thread was sooner.
                    cls.idle.remove(decoder)
                    return decoder
        return cls(group, key)

    def give_back(self) -> None:
        if self._key is not None:
            self.idle.append(self)

    def frames(self, packets: Sequence[tuple[int, bytes]]) -> Iterator[Any]:
        for frame, data in packets:
            packet = av.Packet(len(data))  # This way it has the padding that FFmpeg reads beyond the end.
            packet.update(data)
            packet.pts = frame
            yield from self._context.decode(packet)
        yield from self._context.decode(None)
        self._context.flush_buffers()

    def pixels(self, frame: Any, layout: str) -> Array:
        return self._converter.reformat(frame, format=layout, **_ONE_THREAD).to_ndarray()  # type: ignore[no-any-return]


def decode(packed: bytes, frames: Sequence[int], shape: Sequence[int], layout: str = "") -> Iterator[tuple[int, Array]]:
    """Each of these frames that a group has, with its number. The core calls this."""
    group, wanted, (height, width, channels) = Group.unpack(packed), set(frames), shape
    needed = max((place for place, (frame, _) in enumerate(group.packets) if frame in wanted), default=-1)
    try:
        decoder = _Decoder.take(group)
        for frame in decoder.frames(group.packets[: needed + 1]):
            if frame.pts in wanted:
                if (frame.height, frame.width) not in ((height, width), coded_size(height, width)):
                    raise FormatError(f"expected {height}×{width} pixels, got {frame.height}×{frame.width}")
                if frame.is_corrupt:
                    raise FormatError("its packet is damaged")
                yield (
                    frame.pts,
                    decoder.pixels(frame, layout or ("rgb24" if channels == 3 else "gray"))[:height, :width],
                )
    except av.FFmpegError as error:
        raise FormatError(f"FFmpeg says: {error.strerror}") from None
    decoder.give_back()


def coded_size(height: int, width: int) -> tuple[int, int]:
    """Encoders want even sides of some length, so a picture's last row and column are repeated up to these."""
    return max(_LEAST_SIDE, height + height % 2), max(_LEAST_SIDE, width + width % 2)


class Stream:
    """The packets of an MP4 file's video, which are read when they are asked for. Frames count in display order.

    Attributes:
        frames: How many there are. In a file that was cut short, those before the first group that is not whole.
        times: When each is shown, in seconds.
        is_even: Whether the gaps between them differ by less than half of the usual one.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            with av.open(file, "r", format="mp4") as container:
                if not container.streams.video:
                    raise FormatError("it has no video stream")
                stream = container.streams.video[0]
                context = stream.codec_context
                self.codec, self.extradata = context.codec.canonical_name, context.extradata or b""
                self.size, self.layout = (context.height, context.width), context.pix_fmt
                found = [
                    (packet.pts, packet.pos, packet.size, packet.is_keyframe, packet.is_discard, packet.is_corrupt)
                    for packet in container.demux(stream)
                    if packet.size and packet.pts is not None
                ]
                is_whole, tick = len(found) >= stream.frames, float(stream.time_base)
        except av.FFmpegError as error:
            raise FormatError(f"it is not a whole MP4 file (FFmpeg says: {error.strerror})") from None
        if self.codec not in _DECODERS:
            raise FormatError(f"expected video in one of the codecs {', '.join(_DECODERS)}, got {self.codec}")
        times, self._places, self._sizes, is_key, is_hidden, is_cut = np.array(found, np.int64).reshape(-1, 6).T
        self._numbers = np.argsort(np.argsort(times, kind="stable"))
        # An edit list hides the frames before a start that is not a keyframe. They are still decoded.
        self._hidden = int(self._numbers[is_hidden == 0].min(initial=len(times)))
        self._keys = np.flatnonzero(is_key)
        self._firsts = self._numbers[self._keys]
        end = int(self._numbers[is_hidden == 0].max(initial=-1)) + 1
        self.frames = max(0, (end if is_whole and not is_cut.any() else self._firsts.max(initial=0)) - self._hidden)
        self.times = np.sort(times)[self._hidden :][: self.frames] * tick
        self.is_even = len(self.times) < 3 or np.ptp(gaps := np.diff(self.times)) < np.median(gaps) / 2
        self._last: tuple[int, bytes] = (-1, b"")

    def _group(self, number: int) -> bytes:
        """In an open group, the last frames are decoded after the next keyframe, so it has that too."""
        if self._last[0] != number:
            start, first, later = self._keys[number], self._firsts[number], self._keys[number + 1 :]
            end = self._firsts[number + 1] if len(later) else len(self._numbers)
            near = self._numbers[start : later[1] if len(later) > 1 else None]
            packets = []
            for place in range(start, start + np.flatnonzero((near >= first) & (near < end)).max(initial=0) + 1):
                self._file.seek(self._places[place])
                packets.append((int(self._numbers[place] - first), self._file.read(self._sizes[place])))
            self._last = number, Group(self.codec, self.extradata, packets).pack()
        return self._last[1]

    def on_its_way(self, frame: int, *, is_first: bool = False) -> bytes:
        """As a writer takes a frame: its number in its group, and the group unless the frame before has brought it."""
        frame += self._hidden
        if (number := int(np.searchsorted(self._firsts, frame, "right")) - 1) < 0:
            raise FormatError(f"frame {frame} comes before the first keyframe")
        within = frame - int(self._firsts[number])
        return within.to_bytes(4, "little") + (self._group(number) if is_first or not within else b"")


@contextmanager
def _usual_priority() -> Iterator[None]:
    """For root, SVT-AV1 makes the thread that opens it and its own real-time ones, which then starve all others."""
    if sys.platform != "linux" or os.geteuid():
        yield
        return
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    try:
        yield
    finally:
        for thread in map(int, set(os.listdir("/proc/self/task")) - others):
            with suppress(OSError):  # It has ended.
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    os.sched_setscheduler(thread, policy, priority)


def write(file: Any, pictures: Iterator[Array], settings: dict[str, Any], fps: Any = 30) -> None:
    """Encode pictures of one shape into an MP4 file. A fork waits until that is done."""
    _core.as_encoding(lambda: _write(file, pictures, settings, fps))


def _write(file: Any, pictures: Iterator[Array], settings: dict[str, Any], fps: Any) -> None:
    codec, crf = settings["codec"], settings["crf"] or 30
    options = {"g": str(settings["keyframe_interval"] or 2), "crf": str(crf)}
    options |= {
        "av1": {"preset": "12"},
        "hevc": {"x265-params": "log-level=none:info=0:open-gop=0"},
        "mpeg4": dict.fromkeys(("qmin", "qmax"), str(max(2, crf // 6))),
    }.get(codec, {})
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(_ENCODERS[codec], fps, options, pix_fmt="yuv420p")
        times = itertools.count(-_REORDERED * (codec in ("h264", "hevc")))

        def mux(packets: Sequence[Any]) -> None:
            for packet in packets:
                packet.dts = next(times)  # x265's own are garbage in a stream of one or two frames.
                container.mux(packet)

        for number, picture in enumerate(pictures):
            picture = picture[..., 0] if picture.shape[2:] == (1,) else picture
            size = coded_size(*picture.shape[:2])
            if not number:
                stream.height, stream.width = size
                with _usual_priority():
                    container.start_encoding()
            if size != picture.shape[:2]:
                more = [(0, size[0] - picture.shape[0]), (0, size[1] - picture.shape[1]), (0, 0)]
                picture = np.pad(picture, more[: picture.ndim], "edge")
            frame = av.VideoFrame.from_ndarray(picture, "rgb24" if picture.ndim == 3 else "gray")
            frame.pts = number
            mux(stream.encode(frame))
        mux(stream.encode(None))


def encode(settings: str, pixels: bytes, shape: Sequence[int]) -> list[bytes]:
    """Each picture as a frame on its way. The core calls this."""
    pictures = np.frombuffer(pixels, np.uint8).reshape(-1, *shape)
    write(file := io.BytesIO(), iter(pictures), json.loads(settings))
    file.seek(0)
    if (stream := Stream(file)).frames != len(pictures):
        raise RuntimeError(f"the video encoder made {stream.frames} frames of {len(pictures)} pictures")
    return [stream.on_its_way(frame, is_first=not frame) for frame in range(len(pictures))]


def try_encoder(name: str, video: Any, shape: Sequence[int]) -> None:
    """Pictures are encoded after `add` has returned, so what the encoder would refuse is found out before."""
    try:
        write(io.BytesIO(), iter(np.zeros((1, *shape), np.uint8)), asdict(video))
    except (av.FFmpegError, ValueError) as error:
        raise ValueError(f"compress: {video} cannot encode {name}, of shape {tuple(shape)} ({error})") from None
