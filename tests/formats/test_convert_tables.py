"""Tables with a row for each step, as people save them."""

import base64
import json
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import assert_same, convert, counting, flat, notes, outline
from helpers.interpreter import run_script
from helpers.optional import need, shared_fixture
from helpers.systems import linux_only
from rollstore.formats.containers import cells, csv, json_lines

pa, pq, pd = need("pyarrow"), need("pyarrow.parquet"), need("pandas")

EPISODES = [(2, "terminated"), (3, "truncated"), (1, "cut")]
STEPS = {key: value.astype("f8") if value.dtype.kind == "f" else value for key, value in counting(EPISODES).items()}
STEPS |= {"obs": STEPS["obs"] + 0.5, "next_obs": STEPS["next_obs"] + 0.5}


def frame(vector):
    """With each vector in a cell as `vector` makes it, or without one as numbered columns."""
    columns = {}
    for key, values in STEPS.items():
        if values.ndim == 1 or vector:
            columns[key] = values if values.ndim == 1 else [vector(row) for row in values]
        else:
            columns |= {f"{key}_{i}": part for i, part in enumerate(values.T)}
    return pd.DataFrame(columns)


def check(source, tmp_path):
    data = convert(source, tmp_path / "data")
    assert_same(flat(data[:]), STEPS)
    assert outline(data) == EPISODES and not data.extras


VECTORS = {
    "numbered": None,
    "list": np.ndarray.tolist,
    "printed": str,
    "repr": lambda row: repr(row.astype("f4")),
    "scalars": lambda row: str(list(row)),
    "tuple": lambda row: str(tuple(row.tolist())),
    "wrapped": lambda row: str(row).replace(" ", "\n ", 1),
}
CLEAN = frame(None).to_csv(index=False)
SAVED = {
    "index": frame(None).to_csv(),
    "semicolons": frame(None).to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": frame(None).to_csv(index=False, decimal=","),
    "tabs": frame(None).to_csv(index=False, sep="\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", ", ").replace("next_obs", "Next Obs"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,\n  \n"),
    "title": "sep=,\nRun 7: states and actions,,\n\n" + CLEAN,
    "header again": CLEAN.replace("\n20.5", "\n" + CLEAN.partition("\n")[0] + "\n20.5"),
    "from 1": CLEAN.replace("_1", "_2").replace("_0", "_1"),
    "ones": CLEAN.replace("True", "1").replace("False", "0.0"),
    **{name: frame(vector).to_csv(index=False) for name, vector in VECTORS.items()},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_csv_gives_the_same_steps_however_it_was_saved(tmp_path, how):
    (tmp_path / "steps.txt").write_bytes(SAVED[how].encode())
    check(tmp_path / "steps.txt", tmp_path)


@pytest.mark.parametrize("vector", [None, np.ndarray.tolist])
@pytest.mark.parametrize("kind", ["frame", "parquet", "lines", "records", "folder"])
def test_other_tables_do_too(tmp_path, monkeypatch, kind, vector):
    for module in (cells, json_lines):
        monkeypatch.setattr(module, "BATCH_BYTES", 200)
    table, path = frame(vector), tmp_path / "steps"
    if kind == "parquet":
        table.to_parquet(path, row_group_size=4)
    elif kind == "folder":
        path.mkdir()
        table[:4].to_parquet(path / "a.parquet")
        table[4:].to_csv(path / "b.csv", index=False)
    elif kind == "lines" or (kind == "records" and vector):
        table.to_json(path, orient="records", lines=kind == "lines")
    check(path if path.exists() else table, tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("20.5,-19.5", "20.5,"), "line 4: expected 'obs_1' to be a number.*an empty cell"),
        ("Title\n\n" + CLEAN.replace("\n", "\n\n").replace("4.0,22", "n/a,22"), "line 11: .*'reward'.*'n/a'"),
        (CLEAN + "Total,,,,,,,\n", "line 8: .*'Total'"),
        (CLEAN.replace("3.0,21", "3,0,21"), "line 4 has 9 cells, where the header has 8"),
        (SAVED["semicolons"].replace(";3,0;", ";1.234;"), "cannot tell a decimal mark.*'1.234' in line 4"),
        (SAVED["tabs"].replace("\t3.0\t", "\t1,234\t"), "cannot tell a decimal mark.*'1,234' in line 4"),
        (SAVED["printed"].replace("[ 20.5 -19.5]", "[20.5 ... 1]"), "line 4: .*values left out"),
        (SAVED["printed"].replace("[ 20.5 -19.5]", "[20.5]"), "line 4: .*an array of 2 numbers"),
        (CLEAN.replace("obs_1,a", "obs_2,a"), "numbered up to 2, but 1 is missing"),
        (CLEAN.replace("reward", "Action_0"), "two columns named 'action_0'"),
        (CLEAN.partition("\n")[0] + "\n", "no rows"),
        ('{"obs": 1, "action": 0, "done": 0}\n\n{"obs": 2, "action": 0, "done": 0}\n{"obs": 3,', "line 4 is not valid"),
        ('{"obs": [1], "action": 0, "done": 0}\n{"obs": [2, 3], "action": 0, "done": 0}', "line 2: expected 'obs'"),
        ('{"obs": 1, "action": 0}\n' + "[" * 100_000, "nested too deeply"),
        ("obs,action,done,episode\n" + "1,0,0,0\n2,0,0,1\n" * 5, "take turns between several values of 'episode'"),
    ],
    ids=range(15),
)
def test_what_cannot_be_read_names_the_line_and_the_cause(tmp_path, text, message):
    (tmp_path / "steps").write_text(text, newline="")
    with pytest.raises(rs.FormatError, match=message):
        convert(tmp_path / "steps", tmp_path / "data")
    assert [path.name for path in tmp_path.iterdir()] == ["steps"]


@pytest.mark.parametrize(("encoding", "message"), [("utf-16", "is UTF-16 text"), ("cp1252", "line 2 is not UTF-8")])
def test_another_encoding_is_named(tmp_path, encoding, message):
    (tmp_path / "steps").write_text("obs,action,done,note\n1,0,1,é\n", encoding=encoding)
    with pytest.raises(rs.FormatError, match=message):
        convert(tmp_path / "steps", tmp_path / "data")


def test_columns_may_widen_late_and_a_bad_extra_stops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(csv, "BATCH_BYTES", 256)
    rows = [f"{t},{t % 3},{1 if t < 99 else 0.5},run {t // 50},{t if t != 70 else ''}" for t in range(100)]
    (tmp_path / "steps").write_text("\n".join(["state,action,reward,episode,loss", *rows]))
    data = convert(tmp_path / "steps", tmp_path / "data")
    assert data.episodes["return"].tolist() == [50, 49.5] and data["episode"][-1] == "run 1"
    assert "left out: line 72: expected 'loss'" in notes(data)


def test_given_spaces_set_shapes_and_dtypes(tmp_path):
    table = pd.DataFrame({f"obs_{i}": [i, i / 3] for i in range(4)} | {"action": [1.0, -1.0], "terminated": [0, 1]})
    given = {"observation_space": spaces.Box(0, 9, (2, 2)), "action_space": spaces.Discrete(5, start=-2)}
    data = convert(table, tmp_path / "data", **given)
    assert (data.observation_space, data.action_space) == tuple(given.values())
    assert data["obs"][0].tolist() == [[0, 1], [2, 3]] and data["action"].tolist() == [1, -1]
    assert "there are no rewards" in notes(data) and not data["reward"].any()
    for name, space, message in [
        ("action_space", spaces.Discrete(2), r"'action' to be in Discrete\(2\), got -1"),
        ("observation_space", spaces.Box(0, 9, (3,)), r"got rows of shape \(4,\)"),
        ("observation_space", spaces.Box(0, 9, (4,), np.uint8), "obs: expected uint8"),
    ]:
        with pytest.raises(rs.FormatError, match=message):
            convert(table, tmp_path / "other", **{name: space})


def packed(value):
    return base64.b64encode(need("lz4.frame").compress(pickle.dumps(value))).decode()


def test_rllibs_fragments_are_joined_into_episodes(tmp_path):
    def batch(rows, episode, first):
        columns = {"obs": packed(STEPS["obs"][rows]), "new_obs": packed(STEPS["next_obs"][rows])}
        columns |= {f"{key}s": STEPS[key][rows].tolist() for key in ("action", "reward", "terminated", "truncated")}
        numbers = {"eps_id": [episode] * len(rows), "t": list(range(first, first + len(rows)))}
        return json.dumps({"type": "SampleBatch", "infos": [{}] * len(rows), **numbers, **columns})

    lines = [batch([0], 9, 0), batch([2, 3], 4, 0), batch([1], 9, 1), batch([5], 7, 3), batch([4], 4, 2)]
    (tmp_path / "output.json").write_text("\n".join(lines))
    data = convert(tmp_path / "output.json", tmp_path / "data")
    assert_same(flat(data[:]), STEPS)
    assert outline(data) == EPISODES and data.episodes["start"].tolist() == ["reset", "reset", "unknown"]


def test_a_packed_cell_runs_no_code(tmp_path):
    line = {"type": "SampleBatch", "obs": packed([print]), "actions": [0], "eps_id": [0]}
    (tmp_path / "output.json").write_text(json.dumps(line))
    with pytest.raises(rs.FormatError, match=r"refusing to unpickle builtins\.print"):
        convert(tmp_path / "output.json", tmp_path / "data")


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@linux_only
def test_a_large_table_streams(tmp_path, kind):
    rows = 2_000_000
    table = pa.table({f"obs_{i}": np.arange(rows) + 0.5 for i in range(12)} | {"action": np.arange(rows) % 2})
    (pq.write_table if kind == "parquet" else need("pyarrow.csv").write_csv)(table, tmp_path / "steps")
    script = """
        import pyarrow.csv, pyarrow.parquet, rollstore as rs
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
        before = peak()
        assert len(rs.convert("steps", "data", episode_length=1000)) == 2_000_000
        print(peak() - before)
        """
    assert int(run_script(tmp_path, script)) < 1.25 * table.nbytes


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "total"),
    [
        ("cs285_2023_hopper.pkl", 2, 2000, 7435.026),
        ("gail_cartpole.pt", 10, 2699, 2699),
        ("rllib_cartpole.json", 3, 102, 102),
        ("rllib_pendulum.json", 1, 40, -306.3747),
        ("rllib_cartpole.parquet", 1, 21, 21),
        ("cartpole.csv", 100, 2427, 2427),
    ],
)
def test_files_that_people_published(tmp_path, name, episodes, steps, total):
    options = {"done": "terminated"} if name == "rllib_cartpole.json" else {}  # It has only done flags.
    data = convert(shared_fixture(f"public/{name}"), tmp_path / "data", **options)
    assert (len(data.episodes["id"]), len(data), data["reward"].sum()) == (episodes, steps, pytest.approx(total))


@pytest.mark.parametrize("negative", ["(0.5)", "−0.5", "0.5-", '"(0,5)"'])
def test_a_spreadsheets_negative_number_is_never_read_as_positive(tmp_path, negative):
    rows = "".join(f"{obs},0,1,0\n" for obs in ("1.5", negative, negative, negative))
    (tmp_path / "steps.csv").write_text(f"obs_0,action,reward,done\n{rows}", encoding="utf-8")
    with pytest.raises(rs.FormatError, match=r"line [23]: expected 'obs_0'"):
        convert(tmp_path / "steps.csv", tmp_path / "data")
