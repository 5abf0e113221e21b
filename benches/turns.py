"""A shared machine's speed drifts by the minute, so contestants take turns in short rounds."""

import sys
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

Figures = dict[str, float]


def take_turns(turns: Mapping[str, Callable[[], Figures]], rounds: int) -> dict[str, Any]:
    """Each contestant's medians, and under "rounds" the figures of each of its turns."""
    taken: dict[str, list[Figures]] = {name: [] for name in turns}
    for number in range(1, rounds + 1):
        for name, turn in turns.items():
            taken[name].append(figures := turn())
            text = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            print(f"round {number}, {name}: {text}", file=sys.stderr)
    return {
        name: {key: median(turn[key] for turn in each) for key in each[0]} | {"rounds": each}
        for name, each in taken.items()
    }
