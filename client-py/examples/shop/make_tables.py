"""Writes the synthetic tables of a shop, their spec, and two tasks on them.

Each customer prefers one kind of product, and some stop buying for good. No column says either, so
a model has to read both from the purchases that came before a task's date.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

KINDS = ["tea", "boots", "novel", "lamp", "racket", "paint", "cable", "seeds"]
ADJECTIVES = ["plain", "large", "organic", "used", "classic"]
PRODUCTS, DAYS, HORIZON = 160, 330, pd.Timedelta(days=60)
START = pd.Timestamp("2024-01-01")
# The labels of one period are known before the next begins.
DATES = {"train": ["2024-03-01", "2024-04-01", "2024-05-01"], "test": ["2024-09-01"]}


def make_tables(count: int) -> dict[str, pd.DataFrame]:
    random = np.random.default_rng(0)
    customers = pd.DataFrame({"customer_id": [f"c{each}" for each in range(count)]})
    customers["age"] = np.where(random.random(count) < 0.2, np.nan, random.integers(18, 80, count))
    customers["country"] = random.choice(["de", "fr", "jp", "br"], count)

    products = pd.DataFrame({"product_id": 1000 + 7 * np.arange(PRODUCTS)})
    kinds = np.resize(KINDS, PRODUCTS)
    products["title"] = [f"{random.choice(ADJECTIVES)} {kind}" for kind in kinds]
    products["price"] = random.lognormal(3, size=PRODUCTS).round(2)
    products["tags"] = [["new", "sale", "gift"][: random.integers(4)] for _ in kinds]

    last_day, liked = random.uniform(0, 2 * DAYS, count), random.integers(len(KINDS), size=count)
    buyers, days = random.integers(count, size=30 * count), random.uniform(0, DAYS, 30 * count)
    buyers, days = buyers[days < last_day[buyers]], days[days < last_day[buyers]]
    rows = len(buyers)
    kind = np.where(
        random.random(rows) < 0.8, liked[buyers], random.integers(len(KINDS), size=rows)
    )
    bought = kind + len(KINDS) * random.integers(PRODUCTS // len(KINDS), size=rows)
    purchases = pd.DataFrame(
        {
            # A guest has no account.
            "customer_id": customers["customer_id"]
            .iloc[buyers]
            .mask(random.random(rows) < 0.05)
            .array,
            "product_id": products["product_id"].iloc[bought].array,
            "bought_at": START + pd.to_timedelta(days, "D").floor("s"),
            "quantity": random.integers(1, 5, rows),
            "channel": random.choice(["web", "app", "store"], rows),
        }
    )
    return {"customer": customers, "product": products, "purchase": purchases}


def task_rows(purchases: pd.DataFrame, date: pd.Timestamp) -> pd.DataFrame:
    """For each customer who has bought before the date: the products of the next 60 days."""
    times = purchases["bought_at"]
    rows = purchases.loc[times <= date, ["customer_id"]].dropna().drop_duplicates()
    later = purchases[(date < times) & (times <= date + HORIZON)]
    bought = later.groupby("customer_id")["product_id"].agg(lambda ids: sorted(set(ids)))
    return rows.assign(date=date, products=rows["customer_id"].map(bought))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder, for `warehouse` and `tasks`")
    parser.add_argument("--customers", type=int, default=2000)
    args = parser.parse_args()

    tables, warehouse, tasks = (
        make_tables(args.customers),
        args.out / "warehouse",
        args.out / "tasks",
    )
    (warehouse / "purchase").mkdir(parents=True)
    tasks.mkdir()
    purchases = tables.pop("purchase")
    for name, rows in tables.items():
        rows.to_parquet(warehouse / f"{name}.parquet", index=False)
    for month, rows in purchases.groupby(purchases["bought_at"].dt.month):
        rows.to_parquet(warehouse / f"purchase/2024-{month:02}.parquet", index=False)
    shutil.copy(Path(__file__).with_name("graph.toml"), warehouse)

    for period, dates in DATES.items():
        rows = pd.concat([task_rows(purchases, pd.Timestamp(date)) for date in dates])
        churn = rows.assign(left=rows["products"].isna()).drop(columns="products")
        churn.to_parquet(tasks / f"churn-{period}.parquet", index=False)
        rows.dropna().to_parquet(tasks / f"recommend-{period}.parquet", index=False)


if __name__ == "__main__":
    main()
