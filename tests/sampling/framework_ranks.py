"""Two ranks under Accelerate and Lightning. `python framework_ranks.py FOLDER` writes FOLDER/RANK.json."""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from torch.utils.data import ChainDataset, DataLoader

import rollstore as rs
from helpers.counting import long_buffer


def sampler_of(source, **options):
    return rs.Sampler(source, 10, **{"order": "epoch", "fields": ["obs"]} | options)


def loader_of(dataset, **options):
    return DataLoader(dataset, **{"batch_size": None} | options)


def epochs(loader, count=2):
    return [[batch["obs"].flatten().tolist() for batch in loader] for _ in range(count)]


def refusal(loader):
    try:
        next(iter(loader))
    except ValueError as error:
        return str(error)
    return ""


def resumed_epoch(accelerator, data, workers):
    """The first rank's state is loaded on both, as `Accelerator.save_state` has it."""
    sampler, batches = sampler_of(data), []
    for batch in accelerator.prepare(loader_of(sampler, num_workers=workers)):
        batches.append(batch["obs"].tolist())
        if len(batches) == 3:
            (state,) = accelerate.utils.broadcast_object_list([sampler.state_dict()])
            break
    again = sampler_of(data)
    again.load_state_dict(state)
    return [batches + epochs(accelerator.prepare(loader_of(again, num_workers=workers)), 1)[0]]


def under_accelerate(data):
    accelerator = accelerate.Accelerator(cpu=True)
    looked_at = sampler_of(data)
    looked_at.sample()
    loaders = {
        "accelerate": loader_of(sampler_of(data)),
        "accelerate, own seeds": loader_of(sampler_of(data, seed=accelerator.process_index)),
        "accelerate, after a look": loader_of(looked_at),
        "accelerate, workers": loader_of(sampler_of(data), num_workers=2),
        "accelerate, wrapped": loader_of(ChainDataset([sampler_of(data)])),
    }
    prepared = {name: accelerator.prepare(loader) for name, loader in loaders.items()}
    found = {"length": len(prepared["accelerate"])}
    found |= {name: epochs(loader) for name, loader in prepared.items()}
    found["accelerate, not prepared"] = epochs(loader_of(sampler_of(data)))
    found["accelerate, resumed"] = resumed_epoch(accelerator, data, workers=0)
    found["accelerate, resumed in workers"] = resumed_epoch(accelerator, data, workers=1)
    found["buffer"] = refusal(accelerator.prepare(loader_of(sampler_of(long_buffer(50)))))
    found["priorities"] = refusal(accelerator.prepare(loader_of(sampler_of(data, order=rs.Prioritized()))))
    accelerator.dataloader_config.dispatch_batches = False
    found["sharded"] = refusal(accelerator.prepare(loader_of(sampler_of(data), batch_size=1)))
    whole = sampler_of(data, distributed=False, seed=0)
    found["accelerate, sharded"] = epochs(accelerator.prepare(loader_of(whole, batch_size=1)))
    return found


class Noting(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [[], []], [[], []]

    def training_step(self, batch):
        self.trained[self.current_epoch].append(batch["obs"].tolist())
        return self.weight**2

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated[self.current_epoch].append(batch["obs"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def under_lightning(data):
    found = {}
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    for name, wrap in (("lightning", loader_of), ("lightning, no loader", lambda sampler: sampler)):
        model = Noting()
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
        trainer.fit(model, wrap(sampler_of(data)), wrap(sampler_of(data)))
        found |= {name: model.trained, f"{name}, validation": model.validated}
    return found


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    data = rs.Dataset(folder / "data")
    found = under_accelerate(data) | under_lightning(data)
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 2, start_method="fork")
