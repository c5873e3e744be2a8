"""RLlib's offline data, as JSON or Parquet. Fragments of several episodes may alternate."""

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.libraries import arrays
from rollstore.formats.steps.columns import chunks, differs, marks, spans, take
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import record
from rollstore.formats.steps.recording import Reading, Recording


def recognise(reading: Reading) -> bool:
    """Whether it has RLlib's name for an episode's id."""
    return reading.container == "table" and reading.has("eps_id")


def read(reading: Reading) -> Recording:
    """Join the fragments of each episode, in the order in which the episodes first appear."""
    fields = Fields(reading)
    ids, total = fields.tree("eps_id"), fields.rows()
    agents = fields.optional_tree("agent_index")
    starts, episodes, numbers = [], [], dict[object, int]()
    for start, stop in chunks(ids, total):
        if agents is not None and (agents[start:stop] != agents[:1]).any():
            raise FormatError("'agent_index' shows the steps of several agents: convert each agent's rows by itself")
        values = take(ids, max(start - 1, 0), stop)
        changes = np.flatnonzero(np.concatenate([[not start], differs(values[:-1], values[1:])]))
        starts += (changes + max(start - 1, 0)).tolist()
        episodes += [numbers.setdefault(values[row], len(numbers)) for row in changes]
    order = np.argsort(episodes, kind="stable")
    lengths = np.diff(starts, append=total)[order]
    rows = arrays.rows_of(Fields(reading), reading)
    for name, tree in vars(rows).items():
        if tree is not None and not isinstance(tree, str | bool):
            setattr(rows, name, spans(tree, np.array(starts)[order], lengths))
    firsts = (np.cumsum(lengths) - lengths)[np.diff(np.array(episodes)[order], prepend=-1) > 0]
    rows.first = marks(firsts, total)
    if (timestep := rows.extras.get("t")) is not None:
        rows.unknown_start = marks([row for row in firsts.tolist() if timestep[row : row + 1][0] > 0], total)
    return record(rows, reading)
