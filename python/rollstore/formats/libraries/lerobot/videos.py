"""Joins episodes' stored packets into LeRobot's MP4 files, without encoding them again."""

import io
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.storage import video

PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILE_BYTES = 200 << 20
FILES_IN_A_CHUNK = 1000
_MOST_REORDERED = 16  # Frames, in H.264 and HEVC.


class Camera:
    """One feature's files. A new one starts with an episode, when the last is full or has another codec's header."""

    def __init__(self, root: Path, key: str, size: tuple[int, int], fps: float) -> None:
        self._root, self._key, self._size, self._rate = root, key, size, Fraction(fps).limit_denominator(1001)
        self._file, self._bytes, self._frames, self._packets = -1, 0, 0, 0
        self._container: Any = None
        self._header: tuple[str, bytes] | None = None
        self.codec = "av1"

    def add(self, frames: Iterable[bytes], length: int) -> dict[str, Any]:
        """Append an episode's frames on their way, and return its columns of the table of episodes."""
        # Each group by the step of its keyframe, which for the first may lie before the episode.
        groups = {
            step - int.from_bytes(frame[:4], "little"): video.Group.unpack(frame[4:])
            for step, frame in enumerate(frames)
            if len(frame) > 4
        }
        start, group = next(iter(groups.items()))
        # An open group cannot follow another episode. In a new file, the frames before its keyframe are hidden.
        is_open = any(number < 0 for number, _ in group.packets)
        if group[:2] != self._header or self._bytes >= FILE_BYTES or is_open:
            self._open(group)
        first, written = self._frames - start, set[int]()
        for keyframe, group in groups.items():
            if group[:2] != self._header:
                raise ValueError(f"{self._key}: an episode has video of two kinds; rs.save it with compress=rs.Video()")
            for step, data in ((keyframe + number, data) for number, data in group.packets):
                if step not in written:  # Open groups overlap.
                    written.add(step)
                    self._mux(data, first + step, is_key=step in groups)
        chunk, file = divmod(self._file, FILES_IN_A_CHUNK)
        times = {"from_timestamp": float(first / self._rate), "to_timestamp": float((first + length) / self._rate)}
        return {
            f"videos/{self._key}/{name}": value
            for name, value in ({"chunk_index": chunk, "file_index": file} | times).items()
        }

    def _open(self, group: video.Group) -> None:
        self.close()
        self._file, self._header, self.codec = self._file + 1, group[:2], group.codec
        chunk, file = divmod(self._file, FILES_IN_A_CHUNK)
        path = self._root / PATH.format(video_key=self._key, chunk_index=chunk, file_index=file)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._container = path, video.av.open(str(path), "w", options={"movflags": "faststart"})
        # PyAV takes a header without an encoder only from another file's stream.
        settings = {"codec": group.codec, "crf": None, "keyframe_interval": None}
        video.write(sample := io.BytesIO(), iter(np.zeros((1, 64, 64, 3), np.uint8)), settings)
        with video.av.open(io.BytesIO(sample.getvalue())) as template:
            self._stream = self._container.add_stream_from_template(template.streams.video[0], opaque=True)
        context = self._stream.codec_context
        context.extradata, (context.height, context.width) = group.extradata, self._size
        self._stream.time_base = 1 / self._rate
        self._bytes = self._frames = self._packets = 0
        self._delay = _MOST_REORDERED * (group.codec != "av1")

    def _mux(self, data: bytes, number: int, *, is_key: bool) -> None:
        packet = video.av.Packet(data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, 1 / self._rate, is_key
        packet.pts, packet.dts, packet.duration = number, self._packets - self._delay, 1
        self._container.mux(packet)
        self._packets, self._frames, self._bytes = (
            self._packets + 1,
            max(self._frames, number + 1),
            self._bytes + len(data),
        )

    def finish(self) -> None:
        """Close the last file, and find out its `layout`."""
        self.close()
        with video.av.open(str(self._path)) as container:
            self.layout = container.streams.video[0].codec_context.pix_fmt

    def close(self) -> None:
        if self._container is not None:
            container, self._container = self._container, None
            container.close()
