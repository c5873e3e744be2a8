"""`exchange.py write FOLDER` on one platform, and `exchange.py check FOLDER` on another."""

import json
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import numpy as np

import rollstore as rs
from helpers import pictures, scenarios, stamped


def write(folder):
    scenarios.write_dataset(folder / "plain", 60).annotate(steps={"half": lambda episode: episode["reward"] / 2})
    rs.save(rs.Dataset(folder / "plain"), folder / "lz4", compress=True)
    pictures.record(folder / "jpeg", rs.Jpeg())
    # On Windows this leaves a link, because the old files are mapped.
    rs.save(scenarios.write_dataset(folder / "replaced", 9).select(slice(5)), folder / "replaced", overwrite=True)
    buffer = stamped.make(path=folder / "buffer")
    for stamp in range(12 * stamped.EPISODE, 12 * stamped.EPISODE + 13):
        stamped.add(buffer, stamp)
    buffer.close()
    buffer.save(folder / "snapshot")
    (folder / "digests.json").write_text(json.dumps(digests(folder)))


def digests(folder):
    found = {}
    for name in ("plain", "lz4", "replaced"):
        (data := rs.Dataset(folder / name)).verify()
        found[name] = scenarios.digest(data[:])
        for order in scenarios.ORDERS:
            found[f"{name} {order}"] = scenarios.draw(scenarios.sampler_of(data, order, "pad"), 3)
    found["jpeg"] = scenarios.digest(rs.Dataset(folder / "jpeg")[:])
    buffers = {"buffer": stamped.make(path=folder / "buffer"), "snapshot": rs.ReplayBuffer.load(folder / "snapshot")}
    return found | {name: scenarios.draw(rs.Sampler(it, 32, seed=1, device=None), 3) for name, it in buffers.items()}


def check(folder):
    np.testing.assert_equal(digests(folder), json.loads((folder / "digests.json").read_text()))


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
    print(*sys.argv[1:], "on", sys.platform, "succeeded")
