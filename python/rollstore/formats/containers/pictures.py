"""Columns of pictures, from image files and from video. JPEG and video stay encoded."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.formats.steps.columns import Array, Column, Encoded, Lazy

_OBJECT = np.dtype(object)


def from_files(name: str, count: int, files: Callable[[int, int], Sequence[bytes]], *, bgr: bool = False) -> Column:
    """`files` gives some rows' bytes. The first says what all must be."""
    if not count:
        return np.zeros((0, 1), np.uint8)
    first = _opened(name, 0, files(0, 1)[0])

    def checked(row: int, file: bytes) -> Any:
        image = _opened(name, row, file)
        if (image.size, image.format, image.mode) != (first.size, first.format, first.mode):
            expected, got = (f"{it.mode} {it.format} of {it.height}×{it.width}" for it in (first, image))
            raise FormatError(f"{name}: expected frame {row} to be {expected}, as the first is, got {got}")
        return image

    def whole(row: int, file: bytes) -> bytes:
        checked(row, file)
        if not (file := file.rstrip(b"\0")).endswith(b"\xff\xd9") and file.rfind(b"\xff\xd9") < file.rfind(b"\xff\xda"):
            raise FormatError(f"{name}: the JPEG file of frame {row} is cut short")
        return file

    def encoded(start: int, stop: int) -> Array:
        return np.fromiter(map(whole, range(start, stop), files(start, stop)), object, stop - start)

    def pixels(row: int, file: bytes) -> Array:
        image = checked(row, file)
        try:
            array = np.asarray(image.convert("RGB") if image.mode in ("P", "CMYK") else image)
        except (OSError, ValueError) as error:
            raise FormatError(f"{name}: frame {row} does not decode ({error})") from None
        return np.atleast_3d(array.astype(np.uint16) if image.mode == "I" else array)[..., :: -1 if bgr else 1]

    def decoded(start: int, stop: int) -> Array:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.stack(list(pool.map(pixels, range(start, stop), files(start, stop))))

    if first.format == "JPEG" and first.mode in ("RGB", "L"):
        codec = {"jpeg": {"quality": None, "bgr": bgr, "given": None}}
        return Encoded((count,), _OBJECT, encoded, (first.height, first.width, len(first.mode)), codec)
    like = pixels(0, files(0, 1)[0])
    return Lazy((count, *like.shape), like.dtype, decoded)


def _opened(name: str, row: int, file: bytes) -> Any:
    try:
        return require("PIL.Image", "formats").open(io.BytesIO(file), formats=("JPEG", "PNG", "TIFF", "WEBP"))
    except OSError:
        raise FormatError(f"{name}: frame {row} is not a picture that can be read") from None


class VideoFile:
    """An MP4 file, with as many episodes as it may have."""

    def __init__(self, path: Path) -> None:
        from rollstore.storage import video

        self.path, self._file, self._decode = path, path.open("rb"), video.decode
        try:
            self.stream = video.Stream(self._file)
        except FormatError as error:
            self.close()
            raise FormatError(f"{path}: {error}") from None

    def close(self) -> None:
        self._file.close()

    def column(self, first: int, count: int, *, is_depth: bool = False) -> Column:
        """These frames. The first is decoded now, to see that it can be."""
        stream, shape = self.stream, (*self.stream.size, 3)
        if first < 0 or first + count > stream.frames:
            raise FormatError(
                f"{self.path} is short: expected its frames {first} to {first + count - 1}, got {stream.frames} frames"
            )

        def pixels(frame: int, layout: str = "") -> Array:
            try:
                value = stream.on_its_way(first + frame, is_first=True)
                found = list(self._decode(value[4:], [int.from_bytes(value[:4], "little")], shape, layout))
            except FormatError as error:
                raise FormatError(f"{self.path}: frame {first + frame} does not decode: {error}") from None
            if not found:
                raise FormatError(f"{self.path}: frame {first + frame} does not decode")
            return found[0][1]

        def encoded(start: int, stop: int) -> Array:
            frames = (stream.on_its_way(first + frame, is_first=not frame) for frame in range(start, stop))
            return np.fromiter(frames, object, stop - start)

        def depths(start: int, stop: int) -> Array:
            return np.stack([pixels(frame, stream.layout) for frame in range(start, stop)])[..., None]

        if is_depth and stream.layout.startswith("gray1"):
            return Lazy((count, *stream.size, 1), np.dtype(np.uint16), depths)
        if count:
            pixels(0)
        codec = {"video": {"codec": stream.codec, "crf": None, "keyframe_interval": None}}
        return Encoded((count,), _OBJECT, encoded, shape, codec)
