"""A LeRobot dataset, with one frame of each camera and 50 actions to a sample, beside the real LeRobot."""

import itertools
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from gymnasium import spaces

import rollstore as rs
from benches.harness import OURS, Bench, Contender, Measure, expect
from rollstore import _core
from rollstore.storage.access import encoded_reader, field_codecs, stored_bytes

_CHUNK, _BATCH = 50, 64
_PASS = """
import os, sys, psutil, rollstore as rs
memory = files = 0
for batch in rs.Sampler(rs.Dataset(sys.argv[1]), 64, order="epoch", fields=["obs"], device=None):
    own = psutil.Process()
    memory, files = max(memory, own.memory_info().rss - own.memory_info().shared), max(files, own.num_fds())
print(f"{memory / 1e6:.0f} MB and {files} open files")
"""


def run(bench: Bench) -> None:
    given = os.environ.get("BENCH_LEROBOT")
    folder = (
        Path(given) if given else _render(bench.scratch, bench.size(8, quick=2), bench.size(200, quick=20), (480, 640))
    )
    kept = rs.convert(folder, bench.scratch / "kept", progress=False)
    cameras = [name for name, codec in field_codecs(kept).items() if not isinstance(codec, str)]
    size = sum(file.stat().st_size for file in folder.rglob("*.mp4"))
    bench.note(
        f"The dataset is {folder.name}: {len(kept):,} frames of {kept[0]['obs'][cameras[0][4:]].shape}. Its video is "
        f"{size / 1e6:.1f} MB, and the converted dataset, with all other fields, {stored_bytes(kept) / 1e6:.1f} MB."
    )
    jpeg, small = (
        rs.save(kept, bench.scratch / name, compress=codec)
        for name, codec in (("jpeg", rs.Jpeg()), ("small", rs.Jpeg(size=(224, 224))))
    )
    bench.note(
        f"As JPEG it takes {stored_bytes(jpeg) / 1e6:.0f} MB, and at 224×224 {stored_bytes(small) / 1e6:.0f} MB."
    )
    with ExitStack() as stack:
        peer = _lerobot(stack, folder)
        for title, data, how, floor in [
            ("a sample, with the video kept", kept, "plain", _video_alone(folder)),
            ("a sample, from JPEG", jpeg, "plain", _jpeg_alone(jpeg, cameras)),
            ("a sample, from JPEG at 224×224", small, "resized", _jpeg_alone(small, cameras)),
        ]:
            contenders = [
                Contender(OURS, _per_sample(_sampler(data).sample, time.process_time), "ours"),
                Contender("LeRobot", peer(how), config="with Resize" * (how == "resized")),
                Contender("decoding alone", _per_sample(floor, time.process_time), "limit"),
            ]
            bench.report(f"{title}, in CPU time", "µs", bench.alternate(contenders))
    for title, data in (("the video kept", kept), ("JPEG", jpeg)):
        both = [_on_cores(_sampler(data).sample, cores) for cores in (2, 1)]
        contenders = [Contender(OURS, both[0], "ours"), Contender("on one core", both[1], "reference")]
        bench.report(f"a sample on two cores, from {title}", "µs", bench.alternate(contenders))
    _converting(bench, folder)
    few = rs.convert(_render(bench.scratch / "few", 10, 20, (64, 64)), bench.scratch / "ten", progress=False)
    passes = [
        subprocess.check_output([sys.executable, "-c", _PASS, data.path], text=True).strip()
        for data in (few, rs.save([few] * 100, bench.scratch / "thousand"))
    ]
    bench.note(f"A pass over 10 episodes of video takes {passes[0]}, and one over 1,000 takes {passes[1]}.")


def _render(folder: Path, episodes: int, length: int, size: tuple[int, int]) -> Path:
    """A camera that pans over a texture."""
    rng = np.random.default_rng(0)
    scene = cv2.resize(
        rng.integers(256, size=(90, 120, 3), dtype=np.uint8), (1500, 1100), interpolation=cv2.INTER_CUBIC
    )
    space = spaces.Dict({"images.top": spaces.Box(0, 255, (*size, 3), np.uint8), "state": spaces.Box(-9, 9, (14,))})
    with rs.DatasetWriter(
        folder / "rendered", space, space["state"], compress=rs.Video(), metadata={"fps": 30}
    ) as writer:
        for _ in range(episodes):
            places = (300 + rng.integers(-3, 4, (length + 1, 2)).cumsum(axis=0)).clip(0, 600)
            frames = np.stack([scene[y : y + size[0], x : x + size[1]] for y, x in places])
            obs, flags = (
                {"images.top": frames, "state": rng.random((length + 1, 14), np.float32)},
                np.zeros(length, bool),
            )
            steps = {
                "obs": {key: own[:-1] for key, own in obs.items()},
                "next_obs": {key: own[1:] for key, own in obs.items()},
            }
            steps |= {"action": obs["state"][1:], "has_final_obs": False}
            writer.add_episode(steps | dict.fromkeys(("reward", "terminated", "truncated"), flags))
    return rs.export(writer.path, folder / "a rendered one", "lerobot", progress=False)


def _sampler(data: rs.Dataset) -> rs.Sampler:
    sampler = rs.Sampler(data, _BATCH, offsets={"action": range(_CHUNK)})
    expect(sampler.sample()["action"].shape[:2] == (_BATCH, _CHUNK), "chunks of actions")
    return sampler


def _per_sample(batch: Callable[[], object], clock: Callable[[], float]) -> Measure:
    def measure() -> float:
        start = clock()
        for _ in range(4):
            batch()
        return (clock() - start) / 4 / _BATCH * 1e6

    return measure


def _on_cores(batch: Callable[[], object], cores: int) -> Measure:
    def measure() -> float:
        every = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(every)[:cores])
        _core.dismiss_helpers()  # The next ones count the cores again.
        try:
            return _per_sample(batch, time.perf_counter)()
        finally:
            os.sched_setaffinity(0, every)
            _core.dismiss_helpers()

    return measure


def _lerobot(stack: ExitStack, folder: Path) -> Callable[[str], Measure]:
    script, processes = Path(__file__).parents[1] / "peers/lerobot.py", list[Any]()
    command = [Path(sys.prefix).with_name("lerobot") / "bin/python", "-I", script, folder, str(_CHUNK), str(_BATCH)]

    def measure(how: str) -> float:
        if not processes:
            processes.append(stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True)))  # type: ignore[arg-type]
            measure(how)  # It opens its files.
        print(how, file=processes[0].stdin, flush=True)
        return float(next(line for line in processes[0].stdout if line.startswith("took")).split()[1])

    return lambda how: lambda: measure(how)


def _video_alone(folder: Path) -> Callable[[], None]:
    """From packets in memory to RGB, with one open decoder for each camera."""
    cameras = []
    for file in (next(camera.rglob("*.mp4")) for camera in (folder / "videos").iterdir()):
        container = av.open(str(file))
        (decoder := container.streams.video[0].codec_context).thread_count = 1
        cameras.append((container, decoder, [packet for packet in container.demux(video=0) if packet.size]))
    converter = av.video.reformatter.VideoReformatter()

    def batch() -> None:
        for _, (_, decoder, packets) in itertools.product(range(_BATCH), cameras):
            first = last = random.randrange(len(packets))
            while not packets[first].is_keyframe:
                first -= 1
            frames = [frame for packet in (*packets[first : last + 1], None) for frame in decoder.decode(packet)]
            decoder.flush_buffers()
            converter.reformat(frames[-1], format="rgb24", threads=1).to_ndarray()

    return batch


def _jpeg_alone(data: rs.Dataset, cameras: list[str]) -> Callable[[], None]:
    """libjpeg-turbo, through OpenCV."""
    cv2.setNumThreads(1)
    obs = encoded_reader(data, ["obs"], cameras).take(np.arange(0, len(data), 5))["obs"]
    files = [np.frombuffer(file, np.uint8) for name in cameras for file in obs[name[4:]]]

    def batch() -> None:
        for file in random.choices(files, k=_BATCH * len(cameras)):
            cv2.imdecode(file, cv2.IMREAD_COLOR)

    return batch


def _converting(bench: Bench, folder: Path) -> None:
    def convert() -> float:
        start = time.process_time()
        rs.convert(folder, bench.scratch / "again", overwrite=True, progress=False)
        return 1e3 * (time.process_time() - start)

    def decode() -> float:
        start = time.process_time()
        for file in folder.rglob("*.mp4"):
            with av.open(str(file)) as container:
                container.streams.video[0].codec_context.thread_count = 1
                expect(sum(1 for _ in container.decode(video=0)), "frames")
        return 1e3 * (time.process_time() - start)

    contenders = [Contender(OURS, convert, "ours"), Contender("decoding it, without going to RGB", decode, "reference")]
    bench.report("converting, with the video kept, in CPU time", "ms", bench.alternate(contenders, rounds=3))
