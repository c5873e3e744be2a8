"""A reader of datasets that follows docs/format.md, checks what it states, and uses nothing of rollstore."""

import base64
import io
import json
import re
import struct
from collections import defaultdict, namedtuple
from pathlib import Path
from zlib import crc32

import numpy as np

Commit = namedtuple("Commit", "records rows heap steps next_id flags records_crc crc")
Record = namedtuple("Record", "id timestep rows_end heap_end seed task reward cost env policy kind end flags crc")
COMMIT, RECORD = struct.Struct("<QQQqQQII"), struct.Struct("<QQQQQqddIIBBHI")


def lz4_block(block):
    out, at = bytearray(), 0

    def length(nibble):
        nonlocal at
        total, more = nibble, nibble == 15
        while more:
            total, more, at = total + block[at], block[at] == 255, at + 1
        return total

    while True:
        token, at = block[at], at + 1
        literals = length(token >> 4)
        out += block[at : at + literals]
        at += literals
        if at == len(block):
            return bytes(out)
        distance, at = int.from_bytes(block[at : at + 2], "little"), at + 2
        count = length(token & 15) + 4
        out += (out[-distance:] * (count // distance + 1))[:count]


def picture(codec, data, frame, shape):
    if "jpeg" in codec:
        from PIL import Image

        return np.asarray(Image.open(io.BytesIO(data))).reshape(shape)[..., :: -1 if codec["jpeg"]["bgr"] else 1]
    import av

    name, size, count = struct.unpack_from("<8sII", data)
    name, at, frames = name.rstrip(b"\0").decode(), 16 + 8 * count + size, []
    decoder = av.CodecContext.create({"av1": "libdav1d"}.get(name, name), "r")
    decoder.extradata = data[at - size : at]
    for number, length in struct.iter_unpack("<iI", data[16 : 16 + 8 * count]):
        packet, at = av.Packet(data[at : at + length]), at + length
        packet.pts = number
        frames += decoder.decode(packet)
    found = next(own for own in frames + decoder.decode(None) if own.pts == frame)
    return found.to_ndarray(format="rgb24" if shape[2:] == [3] else "gray")[: shape[0], : shape[1]].reshape(shape)


def special(item):
    kind, value = item.get("$"), item.get("value")
    if kind == "array":
        elements = np.frombuffer(base64.b64decode(value), item["dtype"])
        return elements[0] if item["shape"] is None else elements.reshape(item["shape"])
    if kind == "objects":
        return np.fromiter(value, object).reshape(item["shape"])
    return {"float": float, "tuple": tuple, "dict": dict, "bytes": base64.b64decode}[kind](value) if kind else item


def loads(text):
    return json.loads(text, object_hook=special)


def description(folder):
    spelling = rb'\{"format":"rollstore","version":[12],"crc32":"([0-9a-f]{8})","dataset":(.*)\}'
    crc, body = re.fullmatch(spelling, (folder / "dataset.json").read_bytes(), re.S).groups()
    assert int(crc, 16) == crc32(body)
    return loads(body)


def file_of(folder, name, ending):
    return folder / "{:04}-{:04}-{:02}.{}".format(*name, ending)


def segment_names(folder):
    matches = (re.match(r"(\d{4,})-(\d{4,})-(\d{2,})\.", file.name) for file in folder.iterdir())
    names = {tuple(map(int, match.groups())) for match in matches if match}
    roster = (folder / "roster").read_bytes() if (folder / "roster").exists() else b""
    for *name, crc in struct.iter_unpack("<4I", roster):
        if crc == crc32(struct.pack("<3I", *name)):
            names.add(tuple(name))
    return sorted(names)


def commit_at(index, offset):
    commit = Commit(*COMMIT.unpack_from(index, offset))
    return commit if commit.crc == crc32(index[offset : offset + 52]) else None


def commits(folder, uid):
    """The commit that counts for each segment, in the order of their names."""
    found = {}
    for name in {name[:2]: name for name in segment_names(folder)}.values():
        index = file_of(folder, name, "index").read_bytes()
        *start, crc = struct.unpack_from("<8sI3IQI", index)
        assert start == [b"ROLLSEG\n", 1, *name, int(uid, 16)]
        header = bytearray(index[: 1536 + 56 * name[2]])
        header[32:36], header[512:568], header[1024:1080] = bytes(4), bytes(56), bytes(56)
        assert crc == crc32(header)
        assert not any(header[32:1536])
        for attempt in range(name[2]):
            found[(*name[:2], attempt)] = commit_at(index, 1536 + 56 * attempt)
        found[name] = max(filter(None, (commit_at(index, 512), commit_at(index, 1024))), key=lambda copy: copy.records)
    return found


def size_of(field):
    return int(np.prod(field["shape"])) * np.dtype(field["dtype"]).itemsize


class Segment:
    def __init__(self, folder, body, name, commit):
        self.fields, self.commit = body["fields"], commit
        planes = {field["place"]["plane"]: field for field in self.fields if field["place"]["in"] == "plane"}
        self.strides = {"rows": body["row_size"]}
        self.strides |= {f"plane{number}": -(-size_of(planes[number]) // 8) * 8 for number in range(len(planes))}
        endings = [*self.strides, *(["heap"] if any(field["place"]["in"] == "heap" for field in self.fields) else [])]
        self.files = {ending: file_of(folder, name, ending).read_bytes() for ending in endings}
        self.index = file_of(folder, name, "index").read_bytes()[1536 + 56 * name[2] :][: 80 * commit.records]
        assert crc32(self.index) == commit.records_crc

    def records(self):
        """Each record with its rows."""
        row = heap = next_id = 0
        for number, record in enumerate(map(Record._make, RECORD.iter_unpack(self.index))):
            data = [self.files[ending][row * size : record.rows_end * size] for ending, size in self.strides.items()]
            data.append(self.files.get("heap", b"")[heap : record.heap_end])
            assert record.crc == crc32(b"".join(data) + self.index[80 * number :][:76])
            yield record, [self.row(position) for position in range(row, record.rows_end)]
            row, heap, next_id = record.rows_end, record.heap_end, max(next_id, record.id + 1)
        assert (row, heap, next_id) == (self.commit.rows, self.commit.heap, self.commit.next_id)

    def slot(self, ending, position):
        return self.files[ending][position * self.strides[ending] : (position + 1) * self.strides[ending]]

    def row(self, position):
        row = self.slot("rows", position)
        values = {field["name"]: self.value(field, row, position) for field in self.fields}
        return {"values": values, "marks": row[2], "timestep": int.from_bytes(row[3:8], "little")}

    def value(self, field, row, position):
        place, size = field["place"], size_of(field)
        if place["in"] == "row":
            data = row[place["offset"] :][:size]
        elif place["in"] == "plane":
            data = self.slot(f"plane{place['plane']}", position)[:size]
        else:
            start, length, back = struct.unpack_from("<QII", row, place["offset"])
            data = self.files["heap"][start : start + length]
            if place["codec"] == "raw":
                return data.decode()
            if isinstance(place["codec"], dict):
                return picture(place["codec"], data, back, field["shape"]) if length else np.zeros(field["shape"], "u1")
            data = bytes(size) if length == 0 else data if length == size else lz4_block(data)
            if back:
                data = bytes(a ^ b for a, b in zip(data, self.files["heap"][start - back :], strict=False))
        return np.frombuffer(data, field["dtype"]).reshape(field["shape"])


def replay(records):
    """An episode's rows, its last extent's record, and whether it was trimmed."""
    rows, last, trimmed = [], None, False
    for record, more in records:
        if record.kind == 0:
            assert record.timestep == len(rows)
            assert (last.end == 0 and not trimmed) if rows else len(more) >= 2
            rows, last, trimmed = rows + more, record, False
        else:
            assert record[4:13] == (0, -1, 0, 0, 0, 0, 1, 0, 0)
            assert not more and record.timestep < len(rows) - 1
            rows, trimmed = rows[: record.timestep + 1] if record.timestep else [], True
    return rows, last, trimmed


def nest(name, space, rows):
    """A key's values in some rows, nested as its space is."""
    if space["type"] == "Dict":
        return {key: nest(f"{name}/{key}", item, rows) for key, item in space["spaces"]}
    if space["type"] == "Tuple":
        return tuple(nest(f"{name}/{number}", item, rows) for number, item in enumerate(space["spaces"]))
    return np.array([row["values"][name] for row in rows], object if space["type"] == "Text" else None)


def episode(schema, number, rows, record, trimmed):
    known = trimmed or not record.flags & 4
    assert [row["timestep"] for row in rows] == list(range(len(rows)))
    assert [row["marks"] for row in rows] == [record.flags & 2] * (len(rows) - 1) + [record.flags & 2 | (not known)]
    array = {"type": "Box"}
    keys = [("action", schema["action_space"]), ("reward", array), ("terminated", array), ("truncated", array)]
    found = {key: nest(key, space, rows[1:]) for key, space in keys + schema["extras"]}
    found["obs"] = nest("obs", schema["observation_space"], rows[:-1])
    found["next_obs"] = nest("obs", schema["observation_space"], rows[1:])
    if schema["info"] is True:
        found["infos"] = [loads(row["values"]["infos"] or "{}") for row in rows]
    elif schema["info"]:
        texts = [{key: row["values"][f"info/{key}"] for key in schema["info"]} for row in rows[1:]]
        found["info"] = [{key: loads(text) for key, text in step.items() if text} for step in texts]
    return found | {
        "id": number,
        "length": len(rows) - 1,
        "return": float(found["reward"].sum(dtype=float)) if trimmed else record.reward,
        "start": "unknown" if record.flags & 2 else "reset",
        "end": "cut" if trimmed else ("cut", "terminated", "truncated")[record.end],
        "seed": record.seed if record.flags & 1 else None,
        "has_seed": bool(record.flags & 1),
        "has_final_obs": known,
        "policy": record.policy,
        "task": record.task,
        "env": record.env,
    }


def read(folder):
    """The metadata and the episodes."""
    folder = Path(folder)
    link = rb'\{"format":"rollstore","version":2,"folder":"(replacement-[0-9a-f]{16})"\}'
    if found := re.fullmatch(link, (folder / "dataset.json").read_bytes()):
        folder /= found[1].decode()
    body = description(folder)
    schema, counted = body["about"]["schema"], commits(folder, body["uid"])
    if schema["optional_cost"] and not any(commit.flags & 1 for commit in counted.values()):
        schema["extras"] = [extra for extra in schema["extras"] if extra[0] != "cost"]
    records, base = defaultdict(list), 0
    for series in sorted({name[0] for name in counted}):
        own = {name: commit for name, commit in counted.items() if name[0] == series}
        for name, commit in own.items():
            for record, rows in Segment(folder, body, name, commit).records() if commit.records else ():
                records[base + record.id].append((record, rows))
        base += max(commit.next_id for commit in own.values())
    replayed = {number: replay(records[number]) for number in sorted(records)}
    episodes = [episode(schema, number, *found) for number, found in replayed.items() if found[0]]
    assert sum(found["length"] for found in episodes) == sum(commit.steps for commit in counted.values())
    return body["about"]["metadata"], episodes
