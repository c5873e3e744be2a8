"""One of two distributed ranks: `python gloo_rank.py FOLDER RANK` leaves what it drew in FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import torch.distributed
from torch.utils.data import DataLoader

import rollstore as rs
from helpers.counting import buffer_of


def main(folder, rank):
    data = rs.Dataset(folder / "data")
    early, early_uniform = rs.Sampler(data, 10, order="epoch", seed=0), rs.Sampler(data, 10, seed=0)
    torch.distributed.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    resumed = rs.Sampler(data, 10, order="epoch")
    resumed.load_state_dict(json.loads((folder / "state.json").read_text()))
    in_workers = {"batch_size": None, "num_workers": 2}
    in_spawned = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    iterables = {
        "epoch": rs.Sampler(data, 10, order="epoch", seed=0),
        "blocks": rs.Sampler(data, 10, order="blocks", seed=0, prefetch=2),
        "unseeded": rs.Sampler(data, 10, order="epoch"),
        "own seeds": rs.Sampler(data, 10, order="epoch", seed=rank),
        "resumed": resumed,
        "workers": DataLoader(rs.Sampler(data, 10, order="epoch"), **in_workers),
        "made early": DataLoader(early, **in_spawned),
        "not distributed": rs.Sampler(data, 10, order="epoch", distributed=False),
        "buffer": rs.Sampler(buffer_of(101), 10, order="epoch"),
    }
    drawn = {name: [[b["obs"].tolist() for b in batches] for _ in range(2)] for name, batches in iterables.items()}
    drawn["uniform"] = [sampler.sample()["obs"].tolist() for sampler in (rs.Sampler(data, 10, seed=0), early_uniform)]
    (folder / f"{rank}.json").write_text(json.dumps(drawn))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
