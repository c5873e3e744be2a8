"""Lists, deques, torch files and buffers, as people save them."""

import collections
import pickle
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.foreign import assert_same, convert, counting, flat, notes, outline
from helpers.optional import need

EPISODES = [(2, "terminated"), (1, "terminated"), (3, "terminated")]
STEPS = counting(EPISODES)
FIVE = ("obs", "action", "reward", "next_obs", "terminated")
CUTS = [slice(0, 2), slice(2, 3), slice(3, 6)]
Transition = collections.namedtuple("Transition", "state action next_state reward done")


def tuples(*keys):
    return list(zip(*(STEPS[key] for key in keys), strict=True))


def episodes(**names):
    return [{name: STEPS[key][cut] for name, key in names.items()} for cut in CUTS]


SOURCES = {
    "tuples": tuples(*FIVE),
    "lists": [list(row) for row in tuples(*FIVE)],
    "deque": collections.deque(tuples(*FIVE), 100),
    "six": tuples(*FIVE, "truncated"),
    "done before next_obs": tuples("obs", "action", "reward", "terminated", "next_obs"),
    "named": [Transition(*row) for row in tuples("obs", "action", "next_obs", "reward", "terminated")],
    "dicts": [
        dict(zip(("state", "action", "reward", "next_state", "done"), row, strict=True)) for row in tuples(*FIVE)
    ],
    "episodes of tuples": [tuples(*FIVE)[cut] for cut in CUTS],
    "episodes": episodes(
        observations="obs", actions="action", rewards="reward", next_obs="next_obs", dones="terminated"
    ),
    "one more observation": [
        episode | {"obs": np.concatenate([episode["obs"], STEPS["next_obs"][cut][-1:]]), "terminated": True}
        for episode, cut in zip(episodes(obs="obs", action="action", reward="reward"), CUTS, strict=True)
    ],
    "tensors": {key: torch.tensor(value) for key, value in STEPS.items()},
    "tuples of tensors": [tuple(map(torch.tensor, row)) for row in tuples(*FIVE)],
}


@pytest.mark.parametrize("how", ["memory", "pickle", "torch", "old torch"])
@pytest.mark.parametrize("name", SOURCES)
def test_every_layout_gives_the_same_steps(tmp_path, name, how):
    source, path = SOURCES[name], tmp_path / "file"
    if how == "pickle":
        path.write_bytes(pickle.dumps(source))
    elif how != "memory":
        torch.save(source, path, _use_new_zipfile_serialization=how == "torch")
    data = convert(source if how == "memory" else path, tmp_path / "data", done="terminated")
    assert_same(flat(data[:]), STEPS)
    assert outline(data) == EPISODES and set(data.episodes["start"]) == {"reset"}


def test_discrete_observations_are_told_from_rewards_and_a_full_deque_starts_unknown(tmp_path):
    rows = collections.deque([(t, 1, t + 1, 0, t == 5) for t in range(6)], 4)
    data = convert(rows, tmp_path / "data", done="truncated")
    assert data["next_obs"].tolist() == [3, 4, 5, 6] and not data["reward"].any()
    assert data.episodes["start"].tolist() == ["unknown"]


def test_padded_episodes_and_bfloat16(tmp_path):
    states = torch.arange(24).reshape(2, 4, 3).bfloat16()
    torch.save({"states": states, "actions": states[..., 0].long(), "lengths": torch.tensor([4, 2])}, tmp_path / "file")
    data = convert(tmp_path / "file", tmp_path / "data")
    assert outline(data) == [(4, "truncated"), (2, "truncated")] and "there are no rewards" in notes(data)
    assert data["obs"].ravel().tolist() == list(range(18))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_runs_no_code_and_one_cut_short_is_refused(tmp_path, is_zip):
    torch.save({"obs": print}, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(rs.FormatError, match="refusing to unpickle"):
        convert(tmp_path / "file", tmp_path / "data")
    torch.save(SOURCES["tensors"], tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    whole = (tmp_path / "file").read_bytes()
    for size in range(1, len(whole), 13):
        (tmp_path / "file").write_bytes(whole[:size])
        with pytest.raises(rs.FormatError):
            convert(tmp_path / "file", tmp_path / "data")


def test_a_small_pickle_of_endless_lists_is_refused_quickly(tmp_path):
    wide, deep = [0.0], {"x": [1]}
    for _ in range(14):
        wide = [wide] * 100
    for _ in range(40):
        deep = {"a": deep, "b": deep}
    for obs in (wide, deep):
        (tmp_path / "file").write_bytes(pickle.dumps({"obs": obs, "action": [0], "done": [1]}))
        with pytest.raises(rs.FormatError, match="limit"):
            convert(tmp_path / "file", tmp_path / "data")


@pytest.mark.parametrize("size", [60, 1000])
@pytest.mark.parametrize(
    ("algorithm", "env_id", "options"),
    [
        ("DQN", "CartPole-v1", {}),
        ("DQN", "FrozenLake-v1", {"n_steps": 3}),
        ("SAC", "Pendulum-v1", {}),
        (
            "DQN",
            "CartPole-v1",
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        ),
    ],
)
def test_a_saved_sb3_buffer_has_the_steps_that_its_envs_took(tmp_path, algorithm, env_id, options, size):
    sb3 = need("stable_baselines3")
    recorders = [rs.Recorder(gym.make(env_id, max_episode_steps=12), tmp_path / str(env)) for env in range(2)]
    envs = sb3.common.vec_env.DummyVecEnv([lambda env=env: env for env in recorders])
    model = getattr(sb3, algorithm)("MlpPolicy", envs, buffer_size=size, learning_starts=999, **options).learn(80)
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    envs.close()
    is_shared = "optimize_memory_usage" in options
    for source in (tmp_path / "buffer.pkl", vars(model.replay_buffer)):
        data = convert(source, tmp_path / "data", overwrite=True, done="truncated" if is_shared else None)
        assert (data.observation_space, data.action_space) == (envs.observation_space, envs.action_space)
        assert len(data) == (80 if size > 80 else size - 2 * is_shared)
        for env in range(2):
            ours, true = data.select(data.episodes["env"] == env)[:], rs.Dataset(tmp_path / str(env))[-len(data) // 2 :]
            for key in ("obs", "action", "reward", *(() if is_shared else ("next_obs", "terminated"))):
                np.testing.assert_allclose(ours[key], true[key], atol=1e-5, err_msg=key)


def test_a_zipped_dataset_and_a_target_with_only_litter(tmp_path):
    data = convert(STEPS, tmp_path / "sent" / "data")
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy" / ".DS_Store").write_bytes(b"x")
    copy = convert(shutil.make_archive(tmp_path / "sent", "zip", tmp_path / "sent"), tmp_path / "copy")
    assert_same(flat(copy[:]), flat(data[:]))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "sent", "sent.zip"]
