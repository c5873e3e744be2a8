"""The mean of some episodes' results, with its spread and confidence interval."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = 1.959963984540054
_T_FOR_FEW = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


class Summary(NamedTuple):
    """What `Stats.summary` returns: a named tuple, in which a value that needs more episodes is NaN.

    Attributes:
        count: The number of episodes.
        mean: Their mean.
        std: Their sample standard deviation.
        low: The lower end of the mean's 95% confidence interval, by Student's t.
        high: Its upper end.
    """

    count: int  # type: ignore[assignment]
    mean: float
    std: float
    low: float
    high: float

    def __str__(self) -> str:
        if self.count < 2:
            return f"mean {self.mean:.6g}"
        return f"mean {self.mean:.6g}, std {self.std:.4g}, 95% CI [{self.low:.6g}, {self.high:.6g}]"


def summarize_values(values: NDArray[Any]) -> Summary:
    """Summarize one value an episode."""
    n = len(values)
    return _summary(n, float(np.mean(values)) if n else math.nan, float(np.std(values, ddof=1)) if n > 1 else 0.0)


def merge(first: Summary, second: Summary) -> Summary:
    """The summary of two groups of episodes together, by Chan's formula."""
    if not (first.count and second.count):
        return first if first.count else second
    n, shift = first.count + second.count, second.mean - first.mean
    squares = sum(part.std**2 * (part.count - 1) for part in (first, second) if part.count > 1)
    squares += shift**2 * first.count * second.count / n
    return _summary(n, first.mean + shift * second.count / n, math.sqrt(squares / (n - 1)))


def _summary(n: int, mean: float, std: float) -> Summary:
    if n < 2:
        return Summary(n, mean, math.nan, math.nan, math.nan)
    margin = _student(n - 1) * std / math.sqrt(n)
    return Summary(n, mean, std, mean - margin, mean + margin)


def _student(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, to four digits, by the Cornish-Fisher expansion."""
    if degrees in _T_FOR_FEW:
        return _T_FOR_FEW[degrees]
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return float(sum(term / degrees**power for power, term in enumerate(terms)))
