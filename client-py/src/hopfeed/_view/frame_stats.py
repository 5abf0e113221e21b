"""PyTorch Frame's `col_stats`, from the statistics that the build fitted."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.formats import Format, from_numpy
from .frame import EMBEDDING, Feature, StoredFrame, torch_frame

_TIMES = ("OLDEST_TIME", "MEDIAN_TIME", "NEWEST_TIME")
_CATEGORY_TYPES: dict[str, Callable[[str], Any]] = {
    "text": str,
    "integer": int,
    "float": float,
    "bool": "true".__eq__,
}


def time_parts(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    """The year, and from 0 the month, the day, the day of the week, the hour, minute and second."""
    days, rest = np.divmod(seconds, 86_400)
    months = days.astype("M8[D]").astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    day = days - months.astype("M8[D]").astype(np.int64)
    # 1970 began on a Thursday.
    parts = (year + 1970, month, day, (days + 3) % 7, rest // 3600, rest // 60 % 60, rest % 60)
    return np.stack(parts, -1)


def col_stats(frame: StoredFrame, format: Format) -> dict[str, dict[Any, Any]]:
    """By feature, and then by `StatType`, or for numpy by its name."""
    frame.check_embedded()
    key = str if format == "numpy" else torch_frame().data.StatType
    return {
        each.name: {key(name): value for name, value in _stats(stype, each, format).items()}
        for stype, features in frame.features.items()
        for each in features
    }


def _stats(stype: str, feature: Feature, format: Format) -> dict[str, Any]:
    info = feature.info
    if not feature.column:
        return {"MEAN": 1.0, "STD": 0.0, "QUANTILES": [1.0] * 5}
    if stype == EMBEDDING:
        return {"EMB_DIM": feature.width}
    if stype.endswith("categorical"):
        parse = _CATEGORY_TYPES[info.get("category_type", "text")]
        counts = (
            list(map(parse, info.get("categories", ()))),
            list(map(int, info.get("counts", ()))),
        )
        return {"COUNT" if stype == "categorical" else "MULTI_COUNT": counts}
    if stype == "timestamp":
        seconds = np.array(list(map(int, info.get("times", ()))), np.int64)
        parts = time_parts(seconds) if len(seconds) else np.full((3, 7), -1, np.int64)
        times = dict(zip(_TIMES, from_numpy(parts, "int64", format), strict=True))
        return {"YEAR_RANGE": parts[::2, 0].tolist(), **times}
    return {
        "MEAN": float(info.get("mean", math.nan)),
        "STD": float(info.get("std", math.nan)),
        "QUANTILES": list(map(float, info.get("quantiles", [math.nan] * 5))),
    }
