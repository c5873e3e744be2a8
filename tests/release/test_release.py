"""What a release gave, a program gets today too, but for the corrections that the changelog lists."""

import json
import shutil
from pathlib import Path

import pytest

import rollstore as rs
from helpers import scenarios
from helpers.scenarios import CASES, ORDERS, draw, sampler_of

FOLDER = Path(__file__).parent.parent / "data/rollstore"
RELEASES = {name: json.loads((FOLDER / f"release-{name}/recorded.json").read_text()) for name in ("0fd1771", "907b257")}
FIRST, LATEST = RELEASES["0fd1771"], RELEASES["907b257"]
KEYWORD_KINDS = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
# The first release's digests of these cover what 0.2.0 has corrected. The latest's leave just that out.
CORRECTED_CASES = ["uniform mix", "prioritized mix", "prioritized pad", "prioritized episode"]
# A released parameter, and what it is since 0.2.0.
CORRECTED_PARAMETERS = {
    ("rollstore.Sampler", "boundary"): ["boundary", "KEYWORD_ONLY", "None"],
    ("rollstore.Sampler.sample", "timeout"): ["timeout", "KEYWORD_ONLY", "0"],
}

each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenarios.write_dataset(tmp_path_factory.mktemp("release") / "data")


@pytest.mark.parametrize("case", CASES)
def test_seeded_batches(data, case):
    batches = scenarios.batches_of(data, case)
    assert batches == LATEST["batches"][case]
    if case not in CORRECTED_CASES:
        assert batches == FIRST["batches"][case]


@each_release
@pytest.mark.parametrize("order", ORDERS)
def test_a_saved_state_goes_on(data, order, release):
    recorded = RELEASES[release]["states"][order]
    sampler = sampler_of(data.select(slice(0, 80)), order)
    sampler.load_state_dict(recorded["state"])
    assert draw(sampler, 4) == recorded["then"]


def test_episode_seeds_and_random_actions(tmp_path):
    assert scenarios.runs(tmp_path) == FIRST["runs"] == LATEST["runs"]


@each_release
@pytest.mark.parametrize("workers", [0, 2])
def test_a_half_finished_collect_resumes(tmp_path, workers, release):
    path = shutil.copytree(FOLDER / f"release-{release}/half-finished", tmp_path / "data")
    assert 0 < len(rs.Dataset(path)) < 200
    data = scenarios.complete(path, workers=workers, resume=True)
    data.verify()
    assert scenarios.table_of(data) == RELEASES[release]["resumed"]


def test_a_dataset_and_its_copies_show_which_release_wrote_the_steps(data, tmp_path):
    old = rs.Dataset(FOLDER / "release-907b257/half-finished")
    assert old.metadata["versions"]["rollstore"] == "0.1.0" != rs.__version__
    copy = rs.save(rs.save(old, tmp_path / "first"), tmp_path / "second")
    assert copy.metadata["versions"]["rollstore"] == rs.__version__
    assert copy.metadata["earlier_versions"] == ["0.1.0"]
    assert "earlier_versions" not in rs.save(data.select([0]), tmp_path / "new").metadata


def passed_by_users(name, parameters):
    """Without `self`, and without the constructor of `Stats`, which only rollstore calls."""
    if parameters is None or name == "rollstore.Stats":
        return []
    return [parameter for parameter in parameters if parameter[0] != "self"]


@each_release
def test_every_call_that_was_valid_still_is(release):
    today = scenarios.signatures()
    for name, recorded in RELEASES[release]["signatures"].items():
        if name.startswith("rollstore.collection."):  # The manual shows these names only at the top level.
            continue
        now = passed_by_users(name, today[name])
        before = [CORRECTED_PARAMETERS.get((name, old[0]), old) for old in passed_by_users(name, recorded)]
        positional = [parameter for parameter in before if parameter[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        public = [parameter for parameter in before if parameter[1] in KEYWORD_KINDS and parameter[0][0] != "_"]
        assert [parameter for parameter in public if parameter not in now] == [], name
        assert {kind for _, kind, _ in before if kind.startswith("VAR")} <= {kind for _, kind, _ in now}, name
        if recorded is not None:
            added = [parameter for parameter in now if parameter not in before and parameter[1] in KEYWORD_KINDS]
            assert all(default is not None for _, _, default in added), name


def test_every_rollout_option_is_still_taken():
    assert set(LATEST["rollout options"]) <= set(scenarios.rollout_options())


@each_release
def test_every_command_line_that_was_valid_still_is(release):
    today = scenarios.flags()
    for command, before in RELEASES[release]["flags"].items():
        assert today[command]["arguments"] == before["arguments"]
        assert before["options"].items() <= today[command]["options"].items()
