"""What `compress` takes, and the codec that each field gets from it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from rollstore.arguments import whole_number
from rollstore.storage.columns import is_under
from rollstore.storage.schema import Field, Schema
from rollstore.storage.spaces import Json, array_json

VideoCodec = Literal["av1", "h264", "hevc", "mpeg4"]
Codec = Any  # As a dataset's description spells it: "raw", "lz4", {"jpeg": {...}} or {"video": {...}}.
_LONGEST_SIDE = 65_535
_LEAST_PICTURE_BYTES = 1024  # Smaller arrays of that shape are grids of symbols more often than pictures.


@dataclass(frozen=True)
class Jpeg:
    """A lossy codec for `compress` that stores each image as a JPEG. It decodes faster than video.

    Args:
        quality: From 1 to 100. A higher one keeps more detail.
        size: The (height, width) to resize to. By default images keep their size.
    """

    quality: int = 90
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "quality", whole_number("quality", self.quality, least=1, most=100))
        if self.size is not None:
            if not isinstance(self.size, Sequence) or len(self.size) != 2:
                raise ValueError(f"size: expected (height, width), got {self.size!r:.80}")
            sides = tuple(whole_number("size", side, least=1, most=_LONGEST_SIDE) for side in self.size)
            object.__setattr__(self, "size", sides)


@dataclass(frozen=True)
class Video:
    """A lossy codec for `compress` that stores each episode's images as video, which takes the least space.

    It needs `rollstore[video]`.

    Args:
        codec: "av1", "h264", "hevc" or "mpeg4".
        crf: The encoder's constant rate factor, from 1 to 51. A lower one keeps more detail.
        keyframe_interval: The frames from one keyframe to the next. A longer interval takes less space, but a frame is
            decoded from its keyframe on. Within a sampler's window, each packet is decoded once.
    """

    codec: VideoCodec = "av1"
    crf: int = 30
    keyframe_interval: int = 2

    def __post_init__(self) -> None:
        if self.codec not in get_args(VideoCodec):
            raise ValueError(f"codec: expected one of {get_args(VideoCodec)}, got {self.codec!r:.80}")
        for name, most in (("crf", 51), ("keyframe_interval", 65_535)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least=1, most=most))


Compress = bool | Jpeg | Video | Mapping[str, bool | Jpeg | Video]


def checked(compress: Any) -> Compress:
    def one(name: str, value: Any) -> bool | Jpeg | Video:
        if isinstance(value, Jpeg | Video):
            return value
        if value not in (True, False, None):
            raise TypeError(f"{name}: expected True, False, an rs.Jpeg() or an rs.Video(), got {value!r:.80}")
        return bool(value)

    if isinstance(compress, Mapping):
        return {str(key): one(f"compress[{key!r}]", value) for key, value in compress.items()}
    return one("compress", compress)


def recorded(compress: Compress) -> Any:
    """For a dataset's metadata."""
    if isinstance(compress, Mapping):
        return {key: recorded(value) for key, value in compress.items()}
    return compress if isinstance(compress, bool) else repr(compress)


def kind_of(codec: Codec) -> str:
    return codec if isinstance(codec, str) else next(iter(codec))


def by_name(schema: Schema, spelled: Sequence[str]) -> dict[str, Codec]:
    """From what the core says of each stored field."""
    return {field.name: json.loads(codec) for field, codec in zip(schema.fields, spelled, strict=False)}


def lossy(codecs: Mapping[str, Codec]) -> list[str]:
    """The fields that are stored as JPEG or video."""
    return [name for name, codec in codecs.items() if not isinstance(codec, str)]


def can_be_picture(field: Field) -> bool:
    is_shaped = len(field.shape) == 2 or (len(field.shape) == 3 and field.shape[2] in (1, 3))
    return is_shaped and field.dtype == "uint8" and all(0 < side <= _LONGEST_SIDE for side in field.shape[:2])


def is_picture(field: Field) -> bool:
    return can_be_picture(field) and len(field.shape) == 3 and math.prod(field.shape) >= _LEAST_PICTURE_BYTES


def choices(schema: Schema, compress: Compress) -> dict[str, bool | Jpeg | Video]:
    """What `compress` says of each field that it covers. The longest key that a field is under counts."""
    chosen: dict[str, bool | Jpeg | Video] = {}
    compress = checked(compress)
    fields = [field for field in schema.fields if not field.variable]
    for key, choice in sorted(compress.items()) if isinstance(compress, Mapping) else [(None, compress)]:
        below = [field for field in fields if key is None or is_under(field.name, key)]
        if not below:
            raise ValueError(f"compress: expected keys among {[field.name for field in fields]}, got {key!r}")
        pictures = [field.name for field in below if is_picture(field) or (field.name == key and can_be_picture(field))]
        if not isinstance(choice, bool) and not pictures:
            got = ", ".join(f"{field.name} {field.dtype}{field.shape}" for field in below)
            raise ValueError(
                f"compress: {choice} expected pictures, which are uint8 of shape (height, width, 1 or 3), or of shape "
                f"(height, width) if a key names them; got {got}"
            )
        chosen |= {field.name: choice if field.name in pictures else bool(choice) for field in below}
    return chosen


def codec_of(field: Field, choice: bool | Jpeg | Video) -> Codec:
    if isinstance(choice, Jpeg):
        given = None if choice.size in (None, tuple(field.shape[:2])) else field.shape[:2]
        return {"jpeg": {"quality": choice.quality, "bgr": False, "given": given}}
    return {"video": asdict(choice)} if isinstance(choice, Video) else "lz4" if choice else "raw"


def arrange(schema: Schema, compress: Compress, otherwise: Mapping[str, Codec]) -> tuple[Schema, list[tuple[int, str]]]:
    """The schema as it is stored, and the codecs for the core. `otherwise` holds where it has a field."""
    chosen = {name: choice for name, choice in choices(schema, compress).items() if name not in otherwise}
    codecs = {field.name: codec_of(field, chosen[field.name]) for field in schema.fields if field.name in chosen}
    for field in schema.fields:
        if isinstance(choice := chosen.get(field.name), Video):
            from rollstore.storage import video

            video.try_encoder(field.name, choice, field.shape)
    sizes = {name: choice.size for name, choice in chosen.items() if isinstance(choice, Jpeg) and choice.size}
    spelled = [
        (number, (codecs | dict(otherwise)).get(field.name, "raw")) for number, field in enumerate(schema.fields)
    ]
    return resized(schema, sizes), [(number, json.dumps(codec)) for number, codec in spelled if codec != "raw"]


def check_same(schema: Schema, compress: Compress, stored: Mapping[str, Codec]) -> None:
    """Raise if `compress` asks for other pixels than a dataset's own codecs keep. False asks for nothing."""
    chosen = choices(schema, compress)
    for field in schema.fields:
        if not chosen.get(field.name):
            continue
        wanted, own = codec_of(field, chosen[field.name]), stored[field.name]
        if wanted != own and not (isinstance(wanted, str) and isinstance(own, str)):
            raise ValueError(
                f"compress: expected the codec that the dataset has for {field.name} ({described(own)}) with the same "
                f"settings, got {chosen[field.name]}. Leave compress out to append with the dataset's own"
            )


def given_sizes(codecs: Mapping[str, Codec]) -> dict[str, Sequence[int]]:
    """The size in which writers take each picture that they resize."""
    jpegs = {name: codec["jpeg"] for name, codec in codecs.items() if kind_of(codec) == "jpeg"}
    return {name: jpeg["given"] for name, jpeg in jpegs.items() if jpeg["given"]}


def resized(schema: Schema, sizes: Mapping[str, Sequence[int]]) -> Schema:
    def resize(name: str, space: Json) -> Json:
        if space["type"] == "Dict":
            return space | {"spaces": [[key, resize(f"{name}/{key}", part)] for key, part in space["spaces"]]}
        if space["type"] == "Tuple":
            return space | {"spaces": [resize(f"{name}/{key}", part) for key, part in enumerate(space["spaces"])]}
        if name not in sizes:
            return space
        return array_json(name, [*sizes[name], *next(f.shape[2:] for f in schema.fields if f.name == name)], "uint8")

    if not sizes:
        return schema
    about = schema.about | {
        "observation_space": resize("obs", schema.about["observation_space"]),
        "action_space": resize("action", schema.about["action_space"]),
        "extras": [[name, resize(name, space)] for name, space in schema.about["extras"]],
    }
    return Schema(about, hide_cost=schema.about["optional_cost"] and "cost" not in schema.extras)


def kept(schema: Schema, sources: Sequence[Mapping[str, Codec]], compress: Compress | None) -> dict[str, Codec]:
    """The codec of each field whose encoded pictures a copy of these sources takes over as they are."""
    chosen, found = {} if compress is None else choices(schema, compress), {}
    for field in schema.fields:
        own = [_copied(codecs.get(field.name, "raw")) for codecs in sources]
        kinds = {(kind_of(codec), kind_of(codec) == "jpeg" and codec["jpeg"]["bgr"]) for codec in own}
        choice = chosen.get(field.name, True)
        is_wanted = choice is True or all(codec == codec_of(field, choice) for codec in own)
        if len(kinds) == 1 and not isinstance(own[0], str) and is_wanted:
            found[field.name] = own[0]
    return found


def _copied(codec: Codec) -> Codec:
    return {"jpeg": codec["jpeg"] | {"given": None}} if kind_of(codec) == "jpeg" else codec


def described(codec: Codec) -> str:
    if isinstance(codec, str):
        return codec
    if "jpeg" in codec:
        return "jpeg" if codec["jpeg"]["quality"] is None else f"jpeg, quality {codec['jpeg']['quality']}"
    return f"{codec['video']['codec']} video"
