"""The one chart: how many times as fast as its fastest peer rollstore is at each job."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benches.results import Row
from benches.tables import number

GROUPS = ("sampling", "adding", "collecting")

_WON, _LOST = "#2a6fb0", "#c8502d"


def draw(rows: Sequence[Row], path: Path) -> None:
    """Draw a bar for each row that has a peer, to the left of 1 where we lose."""
    raced = [(row, lead) for row in rows if (lead := row.lead_over("peer")) is not None]
    leads = [lead for _, lead in raced]
    figure = Figure(figsize=(10, 1.2 + 0.32 * len(raced)), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.barh(
        [row.name for row, _ in raced],
        [lead - 1 for lead in leads],
        left=1,
        height=0.62,
        color=[_WON if lead >= 1 else _LOST for lead in leads],
    )
    for position, (row, lead) in enumerate(raced):
        text = f"{number(lead)}× {row.ranked('peer')[0].name}"
        place = (max(lead, 1), position)
        axes.annotate(text, place, (5, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min([1, *leads]) / 1.2, max([2, *leads]) * 2.2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="0.25", linewidth=1)
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title("rollstore's speed over that of the fastest peer", loc="left")
    figure.savefig(path)
