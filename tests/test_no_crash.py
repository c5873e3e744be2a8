"""No input ends the interpreter, and Ctrl-C is never swallowed."""

import pytest

from helpers.interpreter import run_script
from helpers.optional import need
from helpers.systems import linux_only, unix_only


@unix_only
def test_a_write_that_fails_is_an_os_error_in_every_format(tmp_path):
    need("h5py")
    run_script(
        tmp_path,
        """
        import errno, os, pytest, resource, rollstore as rs
        from rollstore.formats.registry import WRITABLE
        data = rs.collect("CartPole-v1", None, "data", steps=3000, seed=0)
        for limit in (100, 5000, 20_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for format in WRITABLE:
                with pytest.raises(OSError) as caught:
                    rs.export(data, "out-v0", format, **({"fps": 50} if format == "lerobot" else {}))
                assert caught.value.errno == errno.EFBIG, format
        assert not [name for name in os.listdir() if name.startswith(("out", ".tmp"))]
        """,
    )


def test_ctrl_c_ends_an_hdf5_export_whenever_it_comes(tmp_path):
    need("h5py")
    run_script(
        tmp_path,
        """
        import os, pytest, threading, rollstore as rs
        from helpers import systems
        data = rs.collect("CartPole-v1", None, "data", steps=30_000, seed=0)
        rs.export(data.select([0]), "first-v0", "minari")
        for delay in range(20, 200, 12):
            threading.Timer(delay / 1e3, systems.ctrl_c).start()
            with pytest.raises(KeyboardInterrupt):
                rs.export(data, "out-v0", "minari")
        assert not os.path.exists("out-v0")
        """,
    )


@unix_only
def test_ctrl_c_ends_the_making_of_a_sampler(tmp_path):
    run_script(
        tmp_path,
        """
        import pytest, signal, time, numpy as np, rollstore as rs
        obs = np.arange(200_001, dtype="f4")[:, None]
        steps = dict(obs=obs[:-1], action=obs[1:], reward=obs[1:], next_obs=obs[1:], terminated=obs[1:] > 0)
        data = rs.convert(steps, "data")
        rs.Sampler(data, 32, device=None)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in (0.0002, 0.001, 0.005, 0.02):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                rs.Sampler(data, 32, sequence_length=100, boundary="cross", device=None)
                time.sleep(0.1)
        """,
    )


@pytest.mark.parametrize(
    "call",
    [
        'rs.Sampler(data, 2**28, sequence_length="episode", device=None).sample()',
        'rs.Sampler(data, 1, sequence_length=2**27, boundary="pad", fields=["terminated"], device=None).sample()',
        'rs.Sampler(data, 2**28, order="prioritized", device=None).sample()',
        "rs.Sampler(data, 2**27, frame_stack=64, device=None, prefetch=2).sample()",
        'rs.save(data, "copy")',
    ],
)
@linux_only
def test_too_little_memory_is_an_exception(tmp_path, call):
    run_script(
        tmp_path,
        f"""
        import resource, rollstore as rs
        data = rs.collect("CartPole-v1", None, "data", steps=300)
        rs.save(data, "warm"), rs.Sampler(data, 1, device=None).sample()
        for headroom in (1 << 20, 1 << 24, 1 << 30):
            used = int(open("/proc/self/statm").read().split()[0]) * 4096
            resource.setrlimit(resource.RLIMIT_AS, (used + headroom, resource.RLIM_INFINITY))
            try:
                {call}
            except (MemoryError, ValueError, OSError):
                pass
        assert len(data["obs"]) == 300
        """,
    )


def test_an_episodes_arrays_can_be_written_to_and_the_dataset_stays(tmp_path):
    run_script(
        tmp_path,
        """
        import numpy as np, torch, rollstore as rs
        for width in (3, 100_000):
            steps = dict(obs=np.ones((9, width), "f4"), action=[0] * 9, reward=[1] * 9, terminated=[0] * 8 + [1])
            data = rs.convert(steps, f"data{width}")
            torch.as_tensor(data.episode(0)["obs"]).mul_(2)
            assert (data.episode(0)["obs"] == 1).all() and (data["obs"] == 1).all()
            data.verify()
        """,
    )


@unix_only
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_signal_during_an_add_of_tensors_is_raised_and_leaves_only_true_steps(tmp_path, device):
    run_script(
        tmp_path,
        f"""
        import pytest, signal, torch, rollstore as rs
        from gymnasium.spaces import Box
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        numbers = list(torch.arange(20_000.0)[:, None])
        for trial in range(150):
            buffer = rs.ReplayBuffer(8, Box(0, 1e5, (1,)), Box(0, 1e5, (1,)), device={device!r})
            with pytest.raises(KeyboardInterrupt):
                for step, (now, then) in enumerate(zip(numbers, numbers[1:])):
                    if step == 10:
                        signal.setitimer(signal.ITIMER_REAL, 1e-4 + trial * 7e-6)
                    buffer.add(now, now, 0.0, then, False, False)
            kept = rs.Sampler(buffer, 8, order="sequential").sample()
            assert kept["action"].equal(kept["obs"]) and kept["next_obs"].equal(kept["obs"] + 1)
        """,
    )


@unix_only
def test_a_full_disk_under_an_encoder_is_an_os_error(tmp_path):
    run_script(
        tmp_path,
        """
        import pytest, resource, rollstore as rs
        from gymnasium.spaces import Box, Discrete
        space = Box(0, 255, (64, 64, 3), "uint8")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(OSError), rs.DatasetWriter("data", space, Discrete(2), compress=rs.Jpeg()) as writer:
            for _ in range(2000):
                writer.add(space.sample(), 0, 1.0, space.sample(), True, False)
        """,
    )
