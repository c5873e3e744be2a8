"""What is stored through each simulator's wrappers is what the simulator did."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers import simulators as sims
from helpers.optional import need
from rollstore.nested import leaves


def check(data, has_final_obs=True, seen=lambda state: state):
    assert len(data.episodes["id"]) and (data.episodes["has_final_obs"] == has_final_obs).all()
    for position, env in enumerate(data.episodes["env"]):
        episode, length = data.episode(position), 2 + env % 3
        (obs,), (next_obs,) = leaves(episode["obs"]).values(), leaves(episode["next_obs"]).values()
        assert (episode["length"], episode["end"]) == (length, ["terminated", "truncated"][env % 2])
        times = seen(np.arange(length + 1)).tolist()
        assert obs[:, 2].tolist() == times[:-1] and next_obs[:, 2].tolist() == [*times[1:-1], times[-1] * has_final_obs]
        assert episode["reward"].tolist() == list(range(1, length + 1))


def collect(env, path, arrays="torch", **options):
    return rs.collect(env, None, path / "data", episodes=12, arrays=arrays, seed=0, **options)


ENVS = {
    "isaac": lambda device: sims.Isaac(4, device),
    "mjlab": lambda device: sims.Isaac(4, device, auto_reset=False),
    "rsl_rl": lambda device: sims.ForRslRl(sims.Isaac(4, device)),
    "skrl": lambda device: sims.ForSkrl(sims.Isaac(4, device)),
    "maniskill": lambda device: sims.Mani(4, device),
    "maniskill_vector": lambda device: sims.ManiVector(sims.Mani(4, device)),
    "maniskill_vector_by_hand": lambda device: sims.ManiVector(sims.Mani(4, device), auto_reset=False),
}


@pytest.mark.parametrize("name", ENVS)
def test_true_episodes_are_stored_in_one_run_after_another(tmp_path, device, name):
    env = ENVS[name](device)
    check(collect(env, tmp_path / "first"))
    check(collect(env, tmp_path / "second"))


def test_final_observations_are_clipped_as_rl_games_gets_them(tmp_path, device):
    check(collect(sims.ForRlGames(sims.Isaac(4, device)), tmp_path), seen=lambda time: np.minimum(time, 3))


@pytest.mark.parametrize("wrap", [sims.ForRslRl, sims.ForSkrl, sims.ForRlGames])
def test_the_seed_reaches_the_simulator(wrap):
    envs = [sims.Isaac() for _ in range(3)]
    for env, seed in zip(envs, (1, 1, 2), strict=True):
        rs.evaluate(wrap(env), None, episodes=4, arrays="torch", seed=seed)
    assert envs[0].seeds[-1] == envs[1].seeds[-1] != envs[2].seeds[-1]


def test_a_recorder_goes_on_through_a_reset_that_skrl_ignores(tmp_path):
    with rs.Recorder(sims.ForSkrl(sims.Isaac()), tmp_path / "data", episodes=4) as recorder:
        for _ in range(4):
            recorder.reset()
            recorder.step(torch.zeros(4, 2))
    check(rs.Dataset(tmp_path / "data"))


def test_an_observation_wrapper_also_changes_the_final_observations(tmp_path, device):
    env = gym.wrappers.TransformObservation(sims.Isaac(4, device), lambda obs: {"policy": 2 * obs["policy"]}, None)
    check(collect(sims.ForRslRl(with_seed(env)), tmp_path), seen=lambda time: 2 * time)


def with_seed(env):
    env.num_envs, env.seed = env.unwrapped.num_envs, env.unwrapped.seed
    return env


def test_one_that_may_have_a_state_is_not_called_again(tmp_path):
    class Doubling(gym.ObservationWrapper):
        def observation(self, obs):
            return {"policy": 2 * obs["policy"]}

    with pytest.warns(UserWarning, match="no final observations"):
        check(collect(Doubling(sims.Isaac()), tmp_path), False, lambda time: 2 * time)


def test_the_wrappers_for_sb3_give_true_final_observations_or_none(tmp_path):
    check(collect(sims.IsaacForSb3(sims.Isaac()), tmp_path / "a", "numpy"))
    with pytest.warns(UserWarning, match="no final observations"):
        check(collect(sims.IsaacForSb3(sims.Isaac(compute_final_obs=False)), tmp_path / "b", "numpy"), False)
    with pytest.warns(UserWarning, match="no final observations"):
        check(collect(sims.ManiForSb3(sims.Mani()), tmp_path / "c", "numpy"), False)


def test_a_camera_of_bytes_under_a_space_of_floats_is_stored_as_jpeg(tmp_path, device):
    data = collect(sims.Isaac(4, device, camera=True), tmp_path, compress=rs.Jpeg())
    pictures = data["next_obs"]["camera"]
    assert pictures.dtype == np.uint8 and np.allclose(pictures.mean(axis=(1, 2, 3)), 50 * data["reward"], atol=2)
    options = {"episodes": 16, "arrays": "torch", "seed": 0, "compress": rs.Jpeg(), "resume": True}
    more = rs.collect(sims.Isaac(4, device, camera=True), None, data.path, **options)
    assert len(more.episodes["id"]) == 16


def test_such_a_camera_also_fills_a_buffer_with_the_envs_spaces(device):
    env = sims.Isaac(4, device, camera=True)
    for place in (None, device):
        buffer = rs.ReplayBuffer(80, env.single_observation_space, env.single_action_space, num_envs=4, device=place)
        rs.Collector(env, None, buffer, arrays="torch").collect(steps=20)
        episode = buffer.episode(0)
        assert episode["next_obs"]["camera"][:, 0, 0, 0].tolist() == (50 * episode["reward"]).tolist()


def test_the_policy_sees_what_is_stored_though_a_partial_reset_draws_new_noise(tmp_path):
    env = sims.Isaac(noise=0.5, auto_reset=False)
    steps = rs.Collector(env, lambda obs: obs["policy"][:, :2] % 1, arrays="torch").rollout(9)
    assert torch.equal(steps["action"], steps["obs"]["policy"][..., :2] % 1)

    with rs.Recorder(env, tmp_path / "data", episodes=8) as recorder:
        recorder.reset(slice(None))
        while not recorder.finished:
            _, _, terminated, truncated, _ = recorder.step(torch.zeros(4, 2))
            recorder.reset((terminated | truncated).nonzero()[:, 0])
    assert "cut" not in rs.Dataset(tmp_path / "data").episodes["end"]


def test_every_step_of_maniskill_has_its_own_info(tmp_path, device):
    data = collect(sims.ManiVector(sims.Mani(4, device)), tmp_path, info=["elapsed_steps", "reached"])
    info = data[:]["info"]
    assert np.array_equal(info["elapsed_steps"], data["reward"]) and np.array_equal(info["reached"], data["reward"] > 1)


def test_a_batch_of_one(tmp_path):
    data = rs.collect(lambda: sims.OneOfABatch(sims.Mani(1)), None, tmp_path / "data", episodes=4, num_envs=2)
    assert data["next_obs"][:, 2].tolist() == [1, 2] * 4
    rescaled = gym.wrappers.RescaleAction(sims.Mani(1), np.float32(0), np.float32(1))
    assert rs.Collector(rescaled, None, arrays="torch").action_space == gym.spaces.Box(0, 1, (2,))


@pytest.mark.parametrize("agents_per_game", [1, 2])
def test_pufferlibs_emulated_envs_are_reset_in_the_next_step(tmp_path, agents_per_game):
    check(collect(sims.Puffer(agents_per_game), tmp_path, "numpy"))


def test_what_cannot_be_driven_says_what_to_pass():
    agents = sims.Isaac()
    agents.possible_agents = ["left", "right"]
    with pytest.raises(TypeError, match="multi_agent_to_single_agent"):
        rs.Collector(agents, None, arrays="torch")
    with pytest.raises(ValueError, match=r"env\.unwrapped"):
        rs.Collector(sims.ForRslRl(sims.Isaac(auto_reset=False)), None, arrays="torch")


@pytest.mark.parametrize("resets_in_step", [False, True])
def test_a_video_has_only_its_own_episodes_pictures(tmp_path, device, resets_in_step):
    imageio = need("imageio.v2")
    rs.evaluate(sims.ManiVector(sims.Mani(2, device), resets_in_step), None, episodes=2, arrays="torch", video=tmp_path)
    for episode in range(2):
        frames = imageio.mimread(tmp_path / f"episode-{episode}.mp4")
        assert [round(frame.mean() / 50) for frame in frames] == list(range(3 + episode - resets_in_step))


def test_one_picture_serves_only_one_env(tmp_path):
    need("imageio.v2")
    rs.evaluate(sims.Isaac(1), None, episodes=1, arrays="torch", video=tmp_path / "one")
    assert (tmp_path / "one" / "episode-0.mp4").exists()
    with pytest.raises(ValueError, match="one picture for all 4 envs"):
        rs.evaluate(sims.ForSkrl(sims.Isaac()), None, episodes=4, arrays="torch", video=tmp_path / "all")
    env = sims.Isaac(1)
    env.render = lambda: None  # As from Isaac Lab 3.0 on.
    with pytest.raises(ValueError, match="gives none though its render_mode"):
        rs.evaluate(env, None, episodes=1, arrays="torch", video=tmp_path / "none")


def test_stable_baselines3_films_each_env_and_not_their_tiles(tmp_path):
    imageio, vec_env = need("imageio.v2"), need("stable_baselines3.common.vec_env")
    env = vec_env.DummyVecEnv([lambda: gym.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=2)] * 2)
    rs.evaluate(env, None, episodes=2, video=tmp_path)
    assert np.shape(imageio.mimread(tmp_path / "episode-1.mp4")) == (2, 400, 600, 3)


def test_supersuit_films_each_agents_own_game(tmp_path):
    imageio, suit = need("imageio.v2"), need("supersuit")
    game = need("mpe2.simple_spread_v4").parallel_env(N=2, max_cycles=1, render_mode="rgb_array")
    rs.evaluate(suit.concat_vec_envs_v1(suit.pettingzoo_env_to_vec_env_v1(game), 2), None, episodes=4, video=tmp_path)
    first, same, other = (imageio.mimread(tmp_path / f"episode-{episode}.mp4") for episode in range(3))
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_pufferlib_never_gets_its_default_seed():
    env = sims.Puffer()
    with rs.Collector(env, None, seed=0) as collector:
        collector.collect(steps=4)
        collector.reset()
        collector.collect(steps=4)
    assert len({42, *env.seeds}) == 3


def test_a_single_env_of_brax_times_out_without_a_final_observation(tmp_path):
    with pytest.warns(UserWarning, match="no final observations"):
        episodes = rs.collect(sims.BraxForGym, None, tmp_path / "data", episodes=2).episodes
    assert episodes["end"].tolist() == ["truncated"] * 2 and not episodes["has_final_obs"].any()
