"""TFRecord files of `tf.train.Example`, without TensorFlow."""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError
from rollstore.extras import require

_HEAD = struct.Struct("<QI")


def records(path: Path) -> Iterator[bytes]:
    """Each record's bytes, once its checksums are found to be right."""
    crc, size = require("google_crc32c", "robots").value, path.stat().st_size

    def is_intact(data: bytes, masked: int) -> bool:
        found = crc(data)
        return bool(((found >> 15 | found << 17) + 0xA282EAD8) & 0xFFFFFFFF == masked)

    with path.open("rb") as file:
        number = 0
        while head := file.read(_HEAD.size):
            length, masked = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
            if not is_intact(head[:8], masked) or file.tell() + length + 4 > size:
                raise FormatError(f"record {number} of {path} is damaged or cut short")
            if not is_intact(data := file.read(length), int.from_bytes(file.read(4), "little")):
                raise FormatError(f"record {number} of {path} fails its checksum")
            yield data
            number += 1


def example(data: bytes) -> dict[str, Any]:
    """Each feature's list of bytes, floats or integers."""
    entries = _example_class().FromString(data).features.feature
    lists = {entry.key: entry.value.ListFields() for entry in entries}
    return {key: found[0][1].value if found else [] for key, found in lists.items()}


@cache
def _example_class() -> Any:
    described, pools, factory = (
        require(f"google.protobuf.{name}", "robots")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file, kinds = described.FileDescriptorProto(name="example", syntax="proto3"), described.FieldDescriptorProto
    one, many = kinds.LABEL_OPTIONAL, kinds.LABEL_REPEATED
    messages = {
        "Bytes": [("value", many, kinds.TYPE_BYTES)],
        "Floats": [("value", many, kinds.TYPE_FLOAT)],
        "Integers": [("value", many, kinds.TYPE_INT64)],
        "Feature": [("bytes", one, "Bytes"), ("floats", one, "Floats"), ("integers", one, "Integers")],
        "Entry": [("key", one, kinds.TYPE_STRING), ("value", one, "Feature")],
        "Features": [("feature", many, "Entry")],
        "Example": [("features", one, "Features")],
    }
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, label, kind) in enumerate(fields, 1):
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    (pool := pools.DescriptorPool()).Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
