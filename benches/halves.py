"""Any single-process loop in our layout: two processes, each with half of the envs and its own storage."""

import multiprocessing
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from benches.rollout import Job, Loop


class Halves(Loop):
    is_parallel = True

    def __init__(self, make: Callable[[Job], Loop], job: Job) -> None:
        context = multiprocessing.get_context("fork")
        self.pipes, self.processes = [], []
        for number in range(2):
            half = replace(job, num_envs=job.num_envs // 2, folder=job.folder / f"half-{number}")
            half.folder.mkdir(exist_ok=True)
            near, far = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(make, half, far), daemon=True))
            self.processes[-1].start()
            far.close()
            self.pipes.append(near)
        configs = [pipe.recv() for pipe in self.pipes]
        self.config = ", ".join(filter(None, [configs[0], "in each of 2 processes"]))

    def collect(self, steps: int) -> int:
        for pipe in self.pipes:
            pipe.send(steps // 2)
        return sum(pipe.recv() for pipe in self.pipes)

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
            process.join()


def _serve(make: Callable[[Job], Loop], job: Job, pipe: Any) -> None:
    loop = make(job)
    pipe.send(loop.config)
    while True:
        pipe.send(loop.collect(pipe.recv()))
