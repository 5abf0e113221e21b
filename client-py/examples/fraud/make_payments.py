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
PARTIES = {"card": ("credit_limit", "is_business"), "merchant": ("size", "is_online")}

Columns = dict[str, Any]


def draw_payments(
    count: int, cards: int, merchants: int, span: int, rng: np.random.Generator
) -> Columns:
    """About `count` payments in order of time. The honest ones are within `span` seconds."""

    def ordinary(rows: int, **fixed: Any) -> Columns:
        is_tiny = rng.random(rows) < HARMLESS_TINY
        drawn = {
            "card": rng.integers(cards, size=rows),
            # A few merchants have much of the trade.
            "merchant": (merchants * rng.random(rows) ** 2).astype(np.int64),
            "second": rng.integers(span, size=rows),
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


def write_parties(folder: Path, kind: str, numbers: Any, rng: np.random.Generator) -> None:
    (number, flag), rows = PARTIES[kind], len(numbers)
    columns = {f"{kind}_id": ids(kind[0], numbers), number: rng.random(rows)}
    table = pa.table(columns | {flag: rng.integers(2, size=rows)})
    pq.write_table(table, folder / f"{kind}s.parquet")


def payments_table(drawn: Columns, prefix: str, start: Any, periods: Any) -> pa.Table:
    columns = dict(drawn)
    keys = {
        "payment_id": ids(prefix, np.arange(len(periods))),
        "card_id": ids("c", columns.pop("card")),
        "merchant_id": ids("m", columns.pop("merchant")),
        "paid_at": start + columns.pop("second"),
        "period": periods,
    }
    return pa.table(keys | columns)


def write(folder: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    cards, merchants = count // PAYMENTS_OF_A_CARD, count // PAYMENTS_OF_A_MERCHANT
    (folder / "payments").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("graph.toml"), folder)
    write_parties(folder, "card", np.arange(cards), rng)
    write_parties(folder, "merchant", np.arange(merchants), rng)

    drawn = draw_payments(count, cards, merchants, (DAYS - 1) * DAY, rng)
    days = drawn["second"] // DAY
    periods = np.searchsorted(list(PERIODS.values()), days, side="right")
    payments = payments_table(drawn, "p", START, np.array(list(PERIODS))[periods])
    for first in range(0, DAYS, DAYS_IN_A_FILE):
        part = payments.filter((days >= first) & (days < first + DAYS_IN_A_FILE))
        pq.write_table(part, folder / "payments" / f"from-day-{first:03}.parquet")
    print(f"{len(days):,} payments in {folder}, {drawn['is_fraud'].mean():.1%} of them fraud")


def write_day(folder: Path, count: int, seed: int, day: int) -> None:
    """A later day's payments, for training, with the cards and merchants that are new that day."""
    rng, known = np.random.default_rng([seed, day]), []
    folder.mkdir(parents=True, exist_ok=True)
    for kind, each in [("card", PAYMENTS_OF_A_CARD), ("merchant", PAYMENTS_OF_A_MERCHANT)]:
        daily = max(1, count // each // DAYS)
        first = count // each + (day - DAYS) * daily
        write_parties(folder, kind, first + np.arange(daily), rng)
        known.append(first + daily)
    cards, merchants = known
    drawn = draw_payments(count // DAYS, cards, merchants, DAY, rng)
    periods = np.full(len(drawn["second"]), "train")
    payments = payments_table(drawn, f"p{day}-", START + day * DAY, periods)
    pq.write_table(payments, folder / "payments.parquet")
    print(f"{len(payments):,} payments in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--payments", type=int, default=50_000, help="the honest ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--day", type=int, help=f"writes only this later day, from {DAYS} on")
    args = parser.parse_args()
    if args.payments < 1000:
        parser.error("--payments is at least 1000, so that there is fraud to find")
    if args.day is None:
        write(args.folder, args.payments, args.seed)
    elif args.day < DAYS:
        parser.error(f"--day is at least {DAYS}, because the first files hold the days before that")
    else:
        write_day(args.folder / f"day-{args.day}", args.payments, args.seed, args.day)


if __name__ == "__main__":
    main()
