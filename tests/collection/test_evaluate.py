"""rs.evaluate and Stats."""

import pickle

import numpy as np
import pytest

import rollstore as rs
from helpers.optional import need
from helpers.toy_envs import Count, jobs, varied, varied_env, zeros
from rollstore.collection.intervals import _student


def test_episodes_have_seeds_of_their_own_however_they_are_spread(tmp_path):
    one = rs.evaluate(varied_env, zeros, episodes=30, seed=0).episodes
    many = rs.evaluate(varied_env, zeros, episodes=30, seed=0, num_envs=5, workers=2).episodes
    assert one["return"].tolist() == many["return"].tolist()
    assert one["length"].tolist() == [varied(int(seed)) for seed in one["seed"]]
    collected = rs.collect(varied_env, zeros, tmp_path / "data", episodes=30, seed=0, progress=False).episodes
    assert len({*one["seed"], *collected["seed"]}) == 60


def test_it_is_deterministic_unless_told_otherwise():
    told = []

    class Told(rs.Policy):
        def act(self, obs, state, context):
            told.append(context.deterministic)
            return zeros(obs), None, None

    rs.evaluate(Count(1), Told(), episodes=1)
    rs.evaluate(Count(1), Told(), episodes=1, deterministic=False)
    assert told == [True, False]


def test_mean_spread_and_interval():
    stats = rs.evaluate(lambda: Count(on_step=lambda env: {"cost": 1}), None, tasks=jobs([1, 2, 3]), num_envs=2)
    assert stats.episodes["return"].tolist() == [1, 3, 6]
    assert stats.summary("cost") == pytest.approx((3, 2, 1, 2 - 2.4841, 2 + 2.4841), abs=1e-3)
    assert "6 steps, 3 episodes" in str(stats) and "return  mean 3.33333, std 2.517, 95% CI [" in str(stats)
    assert str(pickle.loads(pickle.dumps(stats))) == str(stats)


@pytest.mark.parametrize(("degrees", "quantile"), [(5, 2.5706), (9, 2.2622), (29, 2.0452), (1000, 1.9623)])
def test_students_quantile(degrees, quantile):
    assert _student(degrees) == pytest.approx(quantile, abs=5e-4)


def test_no_episode_is_no_error():
    stats = rs.evaluate(Count, None, tasks=[], info=["t"])
    assert stats.steps == 0 and np.isnan(stats.summary().mean) and "0 episodes" in str(stats)


def test_a_video_of_each_episode(tmp_path):
    imageio = need("imageio.v2")
    need("imageio_ffmpeg")
    need("pygame")
    stats = rs.evaluate("CartPole-v1", None, episodes=3, num_envs=2, seed=0, video=tmp_path / "films")
    assert len(list((tmp_path / "films").iterdir())) == 3
    for episode, length in zip(stats.episodes["id"], stats.episodes["length"], strict=True):
        with imageio.get_reader(tmp_path / f"films/episode-{episode}.mp4") as film:
            assert [frame.shape for frame in film.iter_data()] == [(400, 600, 3)] * (length + 1)


def test_an_env_that_makes_no_images(tmp_path):
    need("imageio_ffmpeg")

    class Blind(Count):
        def render(self):
            return None

    with pytest.raises(ValueError, match="rgb_array"):
        rs.evaluate(Blind, None, episodes=1, video=tmp_path)
