"""Writes synthetic card payments as Parquet files, with the `graph.toml` that builds them.

A fraudulent payment's own row is drawn like any other. It shows only in what came just before:
a thief tries a stolen card with a tiny payment and then spends, or a crooked merchant charges many
cards within minutes. The first charges of such a run look like any others until the rest follow.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MINUTE, HOUR, DAY = 60, 3600, 86_400
START, DAYS = np.datetime64("2025-01-01", "s"), 100
# The day on which each period ends.
PERIODS = {"train": 70, "val": 85, "test": DAYS}
DAYS_IN_A_FILE = 10
PAYMENTS_OF_A_CARD, PAYMENTS_OF_A_MERCHANT = 20, 100
# For each honest payment.
THEFTS, RUNS, HARMLESS_TINY = 0.005, 0.0015, 0.02
SPENT_AFTER_A_THEFT, CHARGES_IN_A_RUN = 3, 10
LOG_TINY_AMOUNT = -4.0

Columns = dict[str, Any]


def draw_payments(count: int, cards: int, merchants: int, rng: np.random.Generator) -> Columns:
    """About `count` payments, in order of time."""

    def ordinary(rows: int, **fixed: Any) -> Columns:
        is_tiny = rng.random(rows) < HARMLESS_TINY
        drawn = {
            "card": rng.integers(cards, size=rows),
            # A few merchants have much of the trade.
            "merchant": (merchants * rng.random(rows) ** 2).astype(np.int64),
            "second": rng.integers((DAYS - 1) * DAY, size=rows),
            "log_amount": rng.standard_normal(rows) + is_tiny * LOG_TINY_AMOUNT,
            "is_contactless": rng.integers(2, size=rows),
            "is_fraud": np.zeros(rows, np.int64),
        }
        return drawn | fixed

    def frauds_after(events: Columns, shared: str, each: int, within: int) -> Columns:
        rows = each * len(events[shared])
        seconds = events["second"].repeat(each) + rng.integers(1, within, rows)
        fixed = {shared: events[shared].repeat(each), "is_fraud": np.ones(rows, np.int64)}
        return ordinary(rows, second=seconds, **fixed)

    thefts = round(count * THEFTS)
    probes = ordinary(thefts, log_amount=rng.normal(LOG_TINY_AMOUNT, 0.5, thefts))
    parts = [
        ordinary(count),
        probes,
        frauds_after(probes, "card", SPENT_AFTER_A_THEFT, 2 * HOUR),
        frauds_after(ordinary(round(count * RUNS)), "merchant", CHARGES_IN_A_RUN, 10 * MINUTE),
    ]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in probes}
    order = np.argsort(joined["second"], kind="stable")
    return {name: values[order] for name, values in joined.items()}


def ids(prefix: str, numbers: Any) -> Any:
    return np.char.add(prefix, numbers.astype(str))


def write(folder: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    cards, merchants = count // PAYMENTS_OF_A_CARD, count // PAYMENTS_OF_A_MERCHANT
    (folder / "payments").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("graph.toml"), folder)
    for kind, rows, (number, flag) in [
        ("card", cards, ("credit_limit", "is_business")),
        ("merchant", merchants, ("size", "is_online")),
    ]:
        columns = {f"{kind}_id": ids(kind[0], np.arange(rows)), number: rng.random(rows)}
        table = pa.table(columns | {flag: rng.integers(2, size=rows)})
        pq.write_table(table, folder / f"{kind}s.parquet")

    drawn = draw_payments(count, cards, merchants, rng)
    seconds = drawn.pop("second")
    days = seconds // DAY
    periods = np.searchsorted(list(PERIODS.values()), days, side="right")
    keys = {
        "payment_id": ids("p", np.arange(len(days))),
        "card_id": ids("c", drawn.pop("card")),
        "merchant_id": ids("m", drawn.pop("merchant")),
        "paid_at": START + seconds,
        "period": np.array(list(PERIODS))[periods],
    }
    payments = pa.table(keys | drawn)
    for first in range(0, DAYS, DAYS_IN_A_FILE):
        part = payments.filter((days >= first) & (days < first + DAYS_IN_A_FILE))
        pq.write_table(part, folder / "payments" / f"from-day-{first:03}.parquet")
    print(f"{len(days):,} payments in {folder}, {drawn['is_fraud'].mean():.1%} of them fraud")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--payments", type=int, default=50_000, help="the honest ones")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.payments < 1000:
        parser.error("--payments is at least 1000, so that there is fraud to find")
    write(args.folder, args.payments, args.seed)


if __name__ == "__main__":
    main()
