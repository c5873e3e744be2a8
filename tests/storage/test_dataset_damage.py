"""Files that are damaged, incomplete, too new, moved or read-only."""

import json
import os
import re
import shutil
import struct
from zlib import crc32

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers import second_reader
from helpers.dataset_model import CHOICE, NUMBER, assert_same, box, checksums, counting_dataset, episodes_of
from helpers.systems import WINDOWS
from rollstore import system

SPACE = spaces.Dict({"image": box("uint8", (1025,)), "word": spaces.Text(9)})


def write(path, compress):
    """Episodes 0 and 1 in interleaved extents, and episode 2 in a second segment."""

    def obs(at, count):
        return {"image": np.full((count, 1025), at, np.uint8), "word": [f"step {at}"] * count}

    for count, length in (2, 2), (1, 1):
        with rs.DatasetWriter(path, SPACE, CHOICE, num_envs=count, info=True, compress=compress, append=True) as writer:
            for at in range(length):
                flags, ones = [at == length - 1] * count, [1] * count
                writer.add(obs(at, count), ones, ones, obs(at + 1, count), flags, flags, info={"at": ones})
                writer.flush()
    return path


@pytest.fixture(params=[False, True], ids=["planes", "lz4"])
def folder(request, tmp_path):
    return write(tmp_path / "data", request.param)


def owners(folder):
    """The episode of each byte of the data files, and of the records but for their ids."""
    body, found = second_reader.description(folder), {}
    for name, commit in second_reader.commits(folder, body["uid"]).items():
        segment, before = second_reader.Segment(folder, body, name, commit), (0, 0)
        for number, (record, _) in enumerate(segment.records()):
            spans = {ending: (before[0] * size, record.rows_end * size) for ending, size in segment.strides.items()}
            spans |= {"heap": (before[1], record.heap_end), "index": (1536 + 80 * number + 8, 1536 + 80 * (number + 1))}
            for ending, span in spans.items():
                file = second_reader.file_of(folder, name, ending)
                found |= dict.fromkeys(((file, at) for at in range(*span)), 2 * name[0] + record.id)
            before = record.rows_end, record.heap_end
    return found


def flips(file, offsets):
    """Flips one bit at each offset in turn."""
    with open(file, "r+b", buffering=0) as opened:
        original = opened.read()
        for at in offsets:
            system.write_at(opened.fileno(), bytes([original[at] ^ 1 << (at + at // 8) % 8]), at)
            yield at
            system.write_at(opened.fileno(), original[at : at + 1], at)


def test_verify_finds_every_flipped_byte_and_names_the_episode(folder):
    episodes, named = owners(folder), 0
    for file in sorted(folder.iterdir()):
        # A Dataset that is open sees what is changed in its files, which spares opening it for each byte of data.
        opened = rs.Dataset(folder) if file.suffix in (".rows", ".plane0", ".heap") else None
        for at in flips(file, range(file.stat().st_size)):
            with pytest.raises(rs.FormatError) as caught:
                (opened or rs.Dataset(folder)).verify()
            if opened:
                assert re.findall(r"episode (\d+)", str(caught.value)) == [str(episodes[file, at])]
            if (file, at) in episodes:
                assert f"episode {episodes[file, at]} " in str(caught.value)
                named += 1
    assert named == len(episodes)
    rs.Dataset(folder).verify()


def test_damage_outside_the_data_is_an_error_or_harmless_even_without_verify(folder):
    expected = episodes_of(rs.Dataset(folder))
    for file in folder / "roster", folder / "0000-0000-00.index":
        for _ in flips(file, range(0, file.stat().st_size, 5)):
            try:
                found = episodes_of(rs.Dataset(folder))
            except rs.FormatError:
                continue
            assert_same(found, expected)


def test_damaged_data_is_read_within_bounds(folder):
    for file in folder / "0000-0000-00.rows", folder / "0000-0000-00.heap":
        for _ in flips(file, range(0, file.stat().st_size, 3)):
            data = rs.Dataset(folder)
            try:
                assert len(data[:]["obs"]["image"]) == 5
                assert [len(episode["infos"]) for episode in episodes_of(data)] == [3, 3, 2]
            except rs.FormatError as error:
                assert "damaged" in str(error)


def test_a_truncated_or_missing_file_is_named_at_opening(folder):
    for file in sorted(set(folder.iterdir()) - {folder / "roster"}):
        whole = file.read_bytes()
        for size in len(whole) - 1, len(whole) // 2, 1, 0, None:
            file.unlink()
            if size is not None:
                file.write_bytes(whole[:size])
            with pytest.raises(rs.FormatError, match=re.escape(file.name)):
                rs.Dataset(folder)
        file.write_bytes(whole)
    rs.Dataset(folder).verify()


@pytest.mark.parametrize("name", ["0000-0000-00", "0001-0000-00"])
def test_a_missing_segment_is_named_at_opening(folder, name):
    for file in folder.glob(f"{name}.*"):
        file.unlink()
    with pytest.raises(rs.FormatError, match=f"{name}.index is missing"):
        rs.Dataset(folder)


def test_no_step_depends_on_the_roster(folder):
    expected = episodes_of(rs.Dataset(folder))
    os.truncate(folder / "roster", 20)
    assert_same(episodes_of(rs.Dataset(folder)), expected)
    with pytest.raises(rs.FormatError, match="roster"):
        rs.Dataset(folder).verify()
    (folder / "roster").unlink()
    assert_same(episodes_of(rs.Dataset(folder)), expected)


def test_a_segment_of_another_dataset_is_refused(tmp_path):
    first, second = write(tmp_path / "first", False), write(tmp_path / "second", False)
    for file in second.glob("0001-*"):
        shutil.copy(file, first)
    with pytest.raises(rs.FormatError, match="another dataset"):
        rs.Dataset(first)


def test_a_newer_version_says_so_and_is_not_touched(tmp_path):
    counting_dataset(tmp_path, [1])
    (tmp_path / "dataset.json").write_text('{"format": "rollstore", "version": 3, "all": "new"}')
    before = checksums(tmp_path)
    for call in rs.Dataset, lambda path: rs.DatasetWriter(path, NUMBER, CHOICE, append=True):
        with pytest.raises(rs.FormatError, match=r"version 3.*upgrade"):
            call(tmp_path)
    assert checksums(tmp_path) == before


def test_a_description_that_was_edited_says_so(tmp_path):
    counting_dataset(tmp_path, [1])
    file = tmp_path / "dataset.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2))
    with pytest.raises(rs.FormatError, match="edited or reformatted"):
        rs.Dataset(tmp_path)


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        *((["row_size"], size) for size in (0, 8, 12, 2**20, 2**63, 2**64, -8)),
        *((["fields", 0, "shape"], shape) for shape in ([2**62, 2**62], [2**27], [1] * 99, [-1], [1024])),
        (["fields", 0, "dtype"], "object"),
        (["fields", 0, "place"], {"in": "plane", "plane": 2**40}),
        (["fields", 1, "place", "offset"], 2**64 - 8),
        (["fields", 1, "place", "codec"], "zstd"),
        (["fields"], []),
        (["uid"], "none"),
        (["about"], None),
        (["about", "metadata"], {"$": "pickle", "value": ""}),
        (["about", "schema", "reward_shape"], [2**40]),
        (["about", "schema", "extras"], [["more", {"type": "Discrete"}]]),
    ],
    ids=str,
)
def test_an_absurd_description_with_a_right_checksum_is_refused(tmp_path, keys, value):
    body = json.loads((write(tmp_path, False) / "dataset.json").read_text())["dataset"]
    place = body
    for key in keys[:-1]:
        place = place[key]
    place[keys[-1]] = value
    text = json.dumps(body)
    enclosed = f'{{"format":"rollstore","version":1,"crc32":"{crc32(text.encode()):08x}","dataset":{text}}}'
    (tmp_path / "dataset.json").write_text(enclosed)
    with pytest.raises(rs.FormatError) as caught:
        rs.Dataset(tmp_path)
    assert "fails its checksum" not in str(caught.value)


@pytest.mark.parametrize("value", [2**31, 2**61, 2**63 - 1])
@pytest.mark.parametrize("count", ["records", "rows", "heap", "steps"])
def test_an_absurd_commit_with_a_right_checksum_is_refused(tmp_path, count, value):
    file = write(tmp_path, False) / "0000-0000-00.index"
    index = bytearray(file.read_bytes())
    commit = second_reader.COMMIT.pack(*second_reader.commit_at(index, 512)._replace(**{count: value}))[:52]
    index[512:568] = index[1024:1080] = commit + struct.pack("<I", crc32(commit))
    file.write_bytes(index)
    with pytest.raises(rs.FormatError, match=r"truncated|damaged"):
        rs.Dataset(tmp_path)


def test_what_a_crash_or_a_file_manager_leaves_is_ignored(folder):
    expected = episodes_of(rs.Dataset(folder))
    for file in list(folder.glob("000*")):
        file.write_bytes(file.read_bytes() + b"\xff" * 333)
    for name in ".tmpAb12Cd", ".DS_Store", "._0000-0000-00.index", "0000-0000-00.index 2", "README.md":
        (folder / name).write_text("other")
    rs.Dataset(folder).verify()
    assert_same(episodes_of(rs.Dataset(folder)), expected)


@pytest.mark.parametrize("name", ["my données 1.0", "数据/nested/deep", "100% [a]" if WINDOWS else "100% [a]*"])
def test_a_dataset_may_be_made_at_moved_to_and_copied_to_any_path(tmp_path, name):
    made = write(tmp_path / "made" / name, True)
    expected = episodes_of(rs.Dataset(made))
    (tmp_path / "made").rename(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", tmp_path / "copied")
    linked = "copied" if WINDOWS else "linked"  # There, a symbolic link needs a privilege.
    if not WINDOWS:
        (tmp_path / linked).symlink_to(tmp_path / "copied")
    for place in "moved", "copied", linked:
        data = rs.Dataset(f"{tmp_path}/{place}/{name}/")
        data.verify()
        assert_same(episodes_of(data), expected)
    write(tmp_path / linked / name, True)
    assert [len(rs.Dataset(tmp_path / place / name)) for place in ("moved", "copied")] == [5, 10]
