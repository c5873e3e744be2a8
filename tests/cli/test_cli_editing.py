import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.shell import OMNISAFE, error_of, run, run_json, write, write_mixed


@pytest.fixture
def mixed(tmp_path):
    return write_mixed(tmp_path / "mixed")


@pytest.mark.parametrize(
    ("conditions", "returns"),
    [
        ("--min-return -20", [-10, -20]),
        ("--min-return -20 --fragments", [-10, -20, -1]),
        ("--max-return -20 --min-length 6", [-20, -50]),
        ("--max-cost 0", [-10]),
        ("--min-cost 3", [-20, -50]),
        ("--max-length 2", [-1, -30]),
        ("--policy good", [-10, -20, -1]),
        ("--policy 1 --policy good --no-fragments", [-10, -20, -30, -50]),
        ("--best 0.25", [-10]),
        ("--best 0.6", [-10, -20, -30]),
        ("--best 0.5 --policy poor", [-30]),
    ],
)
def test_filter(mixed, tmp_path, conditions, returns):
    facts = run_json("filter", mixed, tmp_path / "kept", *conditions.split())
    kept, source = rs.Dataset(tmp_path / "kept"), rs.Dataset(mixed)
    assert kept.episodes["return"].tolist() == returns
    np.testing.assert_equal(kept[:], source.select(np.isin(source.episodes["return"], returns))[:])
    assert conditions.split()[0][2:].replace("-", "_") in facts["metadata"]["filter"]


def test_filter_says_when_it_leaves_fragments_out(mixed, tmp_path):
    result = run("filter", mixed, tmp_path / "kept", "--max-cost", 0)
    assert "left out: 1" in result.stderr
    assert "max_cost=0" in result.stdout


def test_best_is_an_exact_count_that_skips_nan(tmp_path):
    path = write(tmp_path / "data", [(total, 1, 0, "terminated") for total in [np.nan, *range(99)]])
    run("filter", path, tmp_path / "kept", "--best", 0.07)
    assert rs.Dataset(tmp_path / "kept").episodes["return"].tolist() == list(range(92, 99))


def test_filter_in_place_needs_overwrite_and_a_match(mixed):
    assert "--overwrite" in error_of("filter", mixed, mixed, "--best", 0.5)
    assert "none of the 5 episodes" in error_of("filter", mixed, mixed, "--min-return", 0, "--overwrite")
    assert len(rs.Dataset(mixed)) == 21
    assert run_json("filter", mixed, mixed, "--best", 0.5, "--overwrite")["steps"] == 10


def test_filter_refuses_what_it_cannot_judge(mixed, tmp_path):
    plain, kept = write(tmp_path / "plain", [(1, 1, 0, "terminated")]), tmp_path / "kept"
    assert "stores no cost" in error_of("filter", plain, kept, "--max-cost", 1, code=2)
    assert "0 (good), 1 (poor)" in error_of("filter", mixed, kept, "--policy", "best", code=2)
    assert "expected a condition" in error_of("filter", mixed, kept, code=2)
    assert "--best" in error_of("filter", mixed, kept, "--best", 10, code=2)
    assert not kept.exists()


@pytest.mark.parametrize(
    ("options", "returns"),
    [
        ("--episode 0,3-4", [-10, -30, -50]),
        ("--drop-episode 1 --drop-episode 3-9", [-10, -1]),
        ("--where length>=4 --where end=truncated", [-20, -50]),
        ("--drop-where cost>0 --where has_final_obs", [-10, -1]),
        ("--where success", [-20, -30]),
    ],
)
def test_filter_by_id_and_by_any_column(mixed, tmp_path, options, returns):
    rs.Dataset(mixed).annotate(episodes={"success": [False, True, False, True, False]})
    run("filter", mixed, tmp_path / "kept", *options.split())
    assert rs.Dataset(tmp_path / "kept").episodes["return"].tolist() == returns
    assert "no episode has the id 7" in error_of("filter", mixed, tmp_path / "x", "--drop-episode", 7, code=2)
    assert "one of the columns id, length" in error_of("filter", mixed, tmp_path / "x", "--where", "size>1", code=2)


def test_a_damaged_episode_can_be_dropped_as_verify_says(mixed, tmp_path):
    value, rows = rs.Dataset(mixed).episode(1)["obs"][2].tobytes(), next(mixed.glob("*.rows"))
    rows.write_bytes(rows.read_bytes().replace(value, bytes(8)))
    assert error_of("verify", mixed).endswith("--drop-episode 1")
    assert run_json("filter", mixed, tmp_path / "kept", "--drop-episode", 1)["steps"] == 15


def test_merge_keeps_the_policies_apart(mixed, tmp_path):
    other = write(tmp_path / "other", [(7, 3, 0, "terminated", 2)], metadata={"policies": [{"name": "third"}]})
    facts = run_json("merge", mixed, other, tmp_path / "both")
    assert [(each["name"], each["steps"]) for each in facts["policies"]] == [("good", 11), ("poor", 10), ("third", 3)]
    assert f"from {other.name}" in run("info", tmp_path / "both").stdout


def test_merge_refuses_unlike_spaces_and_a_forgotten_destination(mixed, tmp_path):
    other = write(tmp_path / "other", [(1, 1, 0, "terminated", 0)], space=spaces.Discrete(4))
    assert "observation_space" in error_of("merge", mixed, other, tmp_path / "both")
    assert "already holds a dataset" in error_of("merge", mixed, other)
    assert not (tmp_path / "both").exists() and len(rs.Dataset(other)) == 1


def test_merge_drops_an_extra_only_when_told_to(mixed, tmp_path):
    plain, both = write(tmp_path / "plain", [(1, 1, 0, "terminated")]), tmp_path / "both"
    assert "only some sources store cost; --no-extras" in error_of("merge", mixed, plain, both)
    assert run_json("merge", mixed, plain, both, "--no-extras")["extras"] == {}
    assert list(run_json("merge", mixed, mixed, both, "--extras", "cost", "--overwrite")["extras"]) == ["cost"]


def test_convert_and_export_give_the_file_back(tmp_path):
    original, data, copy = OMNISAFE / "Pendulum-v1_data.npz", tmp_path / "data", tmp_path / "copy.npz"
    facts = run_json("convert", original, data, "--done", "truncated")
    assert facts["ends"]["truncated"] > 0 == facts["ends"]["terminated"]
    assert run_json("export", data, copy, "--format", "omnisafe", "--compress")["path"] == str(copy)
    with np.load(original) as before, np.load(copy) as after:
        np.testing.assert_equal({key: after[key] for key in before}, dict(before))
    assert "--overwrite" in error_of("export", data, copy, "--format", "omnisafe")


def test_an_error_names_the_flags_that_state_what_is_missing(tmp_path):
    line = error_of("convert", OMNISAFE / "Pendulum-v1_data.npz", tmp_path / "data")
    assert "--done truncated" in line and "--episode-length" in line and "=" not in line


def test_annotations_are_kept_unless_told_otherwise(mixed, tmp_path):
    rs.Dataset(mixed).annotate(episodes={"good": [1, 0, 0, 1, 1], "seen": [1] * 5})
    for number, (flags, kept) in enumerate(
        [([], {"good", "seen"}), (["--annotations=good"], {"good"}), (["--no-annotations"], set())]
    ):
        run("merge", mixed, tmp_path / str(number), *flags)
        assert rs.Dataset(tmp_path / str(number)).episodes.keys() & {"good", "seen"} == kept


def test_a_format_gets_its_own_options(mixed, tmp_path):
    need("pyarrow")
    run("export", mixed, tmp_path / "toy-v0", "--format", "minari", "--data-format", "arrow")
    assert list((tmp_path / "toy-v0").rglob("*.arrow"))
    assert run_json("convert", tmp_path / "toy-v0", tmp_path / "back")["steps"] == 21
    assert "n_step" in error_of("export", mixed, tmp_path / "x.npz", "--format", "omnisafe", "--n-step", 3, code=2)
    assert "minari" in error_of("export", mixed, tmp_path / "x.npz", code=2)


def test_convert_names_a_file_that_it_cannot_read(tmp_path):
    (tmp_path / "notes.txt").write_text("no steps here")
    assert "notes.txt" in error_of("convert", tmp_path / "notes.txt", tmp_path / "data")
    assert not (tmp_path / "data").exists()
