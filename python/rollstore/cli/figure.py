"""The picture of a dataset. This module imports matplotlib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from rollstore.cli import episodes
from rollstore.cli.frames import Strip, strips
from rollstore.cli.report import number
from rollstore.storage.dataset import Dataset
from rollstore.storage.replacing import replacing_file
from rollstore.terminal import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#7F7F7F")
_INK, _FAINT, _RULE = "#222222", "#666666", "#DDDDDD"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": _INK,
    "text.parse_math": False,  # A policy's name may hold dollar signs.
    "axes.edgecolor": _RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#EEEEEE",
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_BINS = 40
_MOST_ROWS, _MOST_STRIPS, _MOST_POINTS = 24, 6, 5000


class Group(NamedTuple):
    """The episodes that share a row and a colour."""

    label: str
    colour: str
    positions: NDArray[np.intp]


def save(data: Dataset, path: Path, *, title: str | None, frames: int, dpi: int) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = draw(data, title=title, frames=frames)
        with replacing_file(path) as draft:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=dpi)


def draw(data: Dataset, *, title: str | None = None, frames: int = 8) -> Figure:
    """A row of charts, and under it any strips of frames."""
    table = data.episodes
    if not len(table["id"]):
        raise ValueError(f"{data.path} has no episodes to draw")
    groups, remark = _groups(data)
    shown = [(group, strip) for group in groups if frames for strip in strips(data, _median(table, group), frames)]
    shown = shown[:_MOST_STRIPS]

    has_cost = "cost" in table
    width = 12.0 if has_cost else 9.5
    heights = [0.55, max(2.8 if has_cost else 2.0, 0.5 + (0.68 if len(groups) < 8 else 0.55) * len(groups))]
    heights += [
        0.5 + min(2.0, width / frames * strip.pictures.shape[1] / strip.pictures.shape[2]) for _, strip in shown
    ]
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    heading, charts, *rows = (figure.add_subfigure(grid[row]) for row in range(len(heights)))
    title = title or printable(episodes.env_name(data) or data.path.name)
    heading.text(0.01, 0.78, title, size=13, weight="bold", va="top")
    heading.text(0.01, 0.32, f"{len(data):,} steps in {len(table['id']):,} episodes{remark}", color=_FAINT, va="top")

    axes = charts.subplots(1, 2 + has_cost, width_ratios=[3, 2, 2.6][: 2 + has_cost], gridspec_kw={"wspace": 0.06})
    _distributions(axes[0], "return", table["return"], groups)
    _distributions(axes[1], "length", table["length"], groups)
    _label_rows(axes[0], groups)
    if has_cost:
        _return_against_cost(axes[2], table, groups)
    for row, (group, strip) in zip(rows, shown, strict=True):
        _strip(row, table, group, strip, frames)
    return figure


def _groups(data: Dataset) -> tuple[list[Group], str]:
    """A group for each policy, and a remark on the episodes that are not in any."""
    table = data.episodes
    chosen, remark = episodes.whole(table), ""
    if not chosen.any():
        chosen, remark = ~chosen, ", all of them fragments (cut, or of unknown start)"
    elif not chosen.all():
        remark = f"; fragments not drawn: {int((~chosen).sum()):,}"
    finite = np.isfinite(table["return"]) & np.isfinite(table.get("cost", 0))
    if not (chosen & finite).any():
        raise ValueError(f"{data.path} has no episode with a finite return and cost to draw")
    if (chosen & ~finite).any():
        remark += f"; not finite, and not drawn: {int((chosen & ~finite).sum()):,}"

    names = episodes.policy_names(data)
    members = {}
    for policy, name in names.items():
        label = printable(name if len(name) <= 32 else f"…{name[-31:]}")
        label = "all" if len(names) == 1 and name == "unnamed" else f"{policy}  {label}" if len(names) > 1 else label
        if len(positions := np.flatnonzero(chosen & finite & (table["policy"] == policy))):
            members[label] = positions
    if len(members) > _MOST_ROWS:
        rest = [members.pop(label) for label in list(members)[_MOST_ROWS - 1 :]]
        members[f"{len(rest)} more policies"] = np.concatenate(rest)
    return [Group(label, _COLOURS[i % len(_COLOURS)], rows) for i, (label, rows) in enumerate(members.items())], remark


def _median(table: Mapping[str, Any], group: Group) -> int:
    return int(group.positions[np.argsort(table["return"][group.positions], kind="stable")[len(group.positions) // 2]])


def _edges(values: NDArray[Any]) -> NDArray[np.float64]:
    """Bins for all policies. Whole numbers get bins of a whole width, or some bins would catch more of them."""
    low, high = float(values.min()), float(values.max())
    if (values == values.round()).all() and max(-low, high) < 1e9:
        step = np.ceil((high - low + 1) / _BINS)
        return np.asarray(low - 0.5 + step * np.arange((high - low) // step + 2))
    margin = max(1e-9 * abs(high), 0.5 * (low == high))  # Equal values still need bins with a width.
    return np.linspace(low - margin, high + margin, _BINS + 1)


def _distributions(axes: Axes, key: str, column: NDArray[Any], groups: Sequence[Group]) -> None:
    """A histogram for each policy, one under the other and each scaled to its row, with a mark at the mean."""
    edges = _edges(np.concatenate([column[group.positions] for group in groups]))
    step = edges[1] - edges[0]
    pad = max(step, (14 - len(edges)) / 2 * step)
    left, right = edges[0] - pad, edges[-1] + pad
    axes.set(xlim=(left, right), ylim=(0.68 - len(groups), 0.7), yticks=[], xlabel=f"episode {key}")
    for row, group in enumerate(groups):
        values = column[group.positions]
        counts, mean = np.histogram(values, edges)[0], values.mean()
        heights = np.maximum(0.62 * counts / counts.max(), 0.02 * (counts > 0))  # A lone outlier stays visible.
        axes.axhline(-row, color=_RULE, linewidth=0.8, zorder=1)
        axes.bar(edges[:-1] + step / 2, heights, 0.9 * step, -row, color=group.colour, linewidth=0)
        axes.annotate("▲", (mean, -row), (0, -6), textcoords="offset points", ha="center", va="center", size=7)
        side, shift = ("left", 6) if mean < left + 0.65 * (right - left) else ("right", -6)
        place: dict[str, Any] = {"textcoords": "offset points", "ha": side, "va": "center"}
        axes.annotate(f"mean {number(mean)}", (mean, -row), (shift, -7), size=8, color=_FAINT, **place)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=key == "length"))
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.grid(axis="x")


def _label_rows(axes: Axes, groups: Sequence[Group]) -> None:
    labels = [f"{group.label}\n{len(group.positions):,} episode{'s' * (len(group.positions) > 1)}" for group in groups]
    axes.set_yticks(0.3 - np.arange(len(groups)), labels, color=_INK)


def _return_against_cost(axes: Axes, table: Mapping[str, Any], groups: Sequence[Group]) -> None:
    total = sum(len(group.positions) for group in groups)
    stride = -(-total // _MOST_POINTS)
    size, alpha = (22, 0.7) if total < 500 else (7, 0.4)
    for group in groups:
        cost, reward = table["cost"][group.positions], table["return"][group.positions]
        axes.scatter(cost[::stride], reward[::stride], size, group.colour, alpha=alpha, linewidths=0)
        axes.scatter(cost.mean(), reward.mean(), 45, group.colour, marker="D", edgecolors=_INK, zorder=3)
    every = f", 1 in {stride:,} episodes" if stride > 1 else ""
    axes.set(xlabel=f"episode cost (◆ mean{every})", ylabel="episode return")
    axes.grid()


def _strip(row: Any, table: Mapping[str, Any], group: Group, strip: Strip, columns: int) -> None:
    episode = f"id {table['id'][strip.position]}, return {number(table['return'][strip.position])}"
    title = f"{group.label}: {printable(strip.field)} along its median episode ({episode})"
    row.suptitle(title, x=0.01, ha="left", size=9)
    cells = row.subplots(1, columns, squeeze=False)[0]
    for axes, timestep, picture in zip(cells, strip.timesteps, strip.pictures, strict=False):
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(f"t = {timestep:,}", size=8, color=_FAINT, labelpad=2)
        axes.spines[:].set(visible=True, color=group.colour)
    for axes in cells[len(strip.timesteps) :]:
        axes.set_axis_off()
