"""LeRobot's loader, run by its own interpreter. For each line that it reads, it prints the CPU time of a sample."""

import os
import random
import sys
import time

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset, LeRobotDatasetMetadata
from torchvision.transforms import v2


def main(folder: str, chunk: int, samples: int) -> None:
    torch.set_num_threads(1)
    fps = LeRobotDatasetMetadata("local/bench", root=folder).fps
    options = {"root": folder, "delta_timestamps": {"action": [step / fps for step in range(chunk)]}}
    options |= {"video_backend": "torchcodec", "return_uint8": True}
    loaders = {
        "plain": LeRobotDataset("local/bench", **options),
        "resized": LeRobotDataset("local/bench", image_transforms=v2.Resize((224, 224)), **options),
    }
    for line in sys.stdin:
        loader = loaders[line.strip()]
        steps = random.choices(range(len(loader)), k=samples)
        start = time.process_time()
        torch.utils.data.default_collate([loader[step] for step in steps])
        print("took", (time.process_time() - start) / samples * 1e6, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
