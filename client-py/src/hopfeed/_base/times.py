"""Times as the server takes them: decimal text, and nanoseconds or seconds for dates."""

import datetime
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentError
from .formats import to_numbers

SECOND = 10**9


def to_times(argument: str, value: Any) -> tuple[NDArray[Any], bool]:
    """The times as numbers, and whether they were dates."""
    times = to_numbers(value)
    if times.dtype == object and all(isinstance(each, datetime.date) for each in times.flat):
        times = np.array([_date(each) for each in times.flat]).reshape(times.shape)
    if times.dtype.kind == "M":
        return _nanoseconds(argument, times), True
    if times.dtype.kind not in "iuf":
        held = "text" if times.dtype.kind in "US" else times.dtype
        raise ArgumentError(
            f"{argument} holds {held}; times are numbers or datetime64, as in "
            "np.datetime64('2024-07-01T12:00'), or a datetime, a date or pandas' Timestamp"
        )
    if not np.isfinite(times).all():
        raise ArgumentError(f"{argument} holds NaN or an infinity; give each row a finite time")
    return times, False


def parse_window(window: Any, in_seconds: bool = False) -> tuple[str, bool]:
    """The window as text, and whether it was a duration."""
    if isinstance(window, datetime.timedelta):
        # That of pandas has nanoseconds, which numpy's conversion would drop.
        window = getattr(window, "asm8", None) or np.timedelta64(window)
    length = to_numbers(window)
    is_duration = length.dtype.kind == "m"
    if is_duration:
        length = _nanoseconds("time_window", length) // (SECOND if in_seconds else 1)
    is_number = length.ndim == 0 and length.dtype.kind in "iuf"
    if not (is_number and 0 <= length < np.inf):
        raise ArgumentError(f"time_window is a number or a timedelta from 0 up, not {window!r}")
    return decimal(length.item()), is_duration


def decimal(number: float) -> str:
    return str(int(number)) if isinstance(number, (int, numbers.Integral)) else repr(float(number))


def _date(date: Any) -> np.datetime64:
    if hasattr(date, "asm8"):
        return np.datetime64(date.asm8)
    if getattr(date, "tzinfo", None):
        date = date.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(date)


def _nanoseconds(argument: str, values: NDArray[Any]) -> NDArray[np.int64]:
    kind = values.dtype.kind
    # Months and years have no one length, and numpy would take their mean.
    if kind == "m" and np.datetime_data(values.dtype)[0] in ("Y", "M", "generic"):
        raise ArgumentError(f"{argument} is {values.dtype}; give it in days or a smaller unit")
    try:
        exact = values.astype(f"{kind}8[ns]")
        # Older numpy overflows silently. NaT equals nothing, so it is caught too.
        if not np.count_nonzero(exact.astype(values.dtype) != values):
            return exact.astype(np.int64)
    except OverflowError:
        pass
    raise ArgumentError(
        f"{argument} holds NaT, or a value that 64 bits of nanoseconds cannot; dates are from 1678 "
        "to 2261"
    )
