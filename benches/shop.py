"""The synthetic shop graph: customers, merchants, and timed transactions with two foreign keys."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# By table, its rows and its features.
TABLES = {"customer": (200_000, 8), "merchant": (20_000, 8), "txn": (5_000_000, 16)}
PARENTS = ("customer", "merchant")
START, SECONDS = 1_700_000_000, 365 * 86_400
# In the variant with a hub, merchant 0 has this share of the transactions.
HUB_SHARE = 0.1
# Among transactions that arrive later: those of a new customer, and those with an earlier time.
NEW_CUSTOMER_SHARE, LATE_SHARE, MOST_SECONDS_LATE = 0.02, 0.05, 30 * 86_400

# `graph.toml` stores `x` alone, and this spec the features below.
FRAMES_SPEC = "frames.toml"
STYPES = {
    "customer": {"x": "embedding", "age": "numerical", "country": "categorical"},
    "merchant": {"x": "embedding", "tags": "multicategorical"},
    "txn": {"x": "embedding", "amount": "numerical", "channel": "categorical", "time": "timestamp"},
}


def num_rows(table: str, scale: float) -> int:
    return max(1, round(TABLES[table][0] * scale))


def features(table: str, rows: int, random: np.random.Generator) -> pa.Array:
    width = TABLES[table][1]
    x = pa.FixedSizeListArray.from_arrays(random.random(rows * width, np.float32), width)
    return x.cast(pa.list_(pa.float32()))


def draw_merchants(rows: int, merchants: int, has_hub: bool, random: np.random.Generator) -> Any:
    if has_hub:
        others = 1 + draw_merchants(rows, merchants - 1, False, random)
        return np.where(random.random(rows) < HUB_SHARE, 0, others)
    return (random.random(rows) ** 3 * merchants).astype(int)


def timestamps(seconds: Any) -> Any:
    return (seconds * 1000).astype("datetime64[ms]")


def write_shop(folder: Path, scale: float, has_hub: bool) -> None:
    """`graph.toml` is written last, so it marks a whole folder."""
    random, plain, frames = np.random.default_rng(0), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for name in TABLES:
        rows = num_rows(name, scale)
        columns = {"id": np.arange(rows), "x": features(name, rows, random)}
        section = f'[nodes.{name}]\nfile = "{name}.parquet"\nid = "id"\n'
        if name == "txn":
            customers, merchants = (num_rows(parent, scale) for parent in PARENTS)
            columns["customer"] = random.integers(customers, size=rows)
            columns["merchant"] = draw_merchants(rows, merchants, has_hub, random)
            columns["time"] = timestamps(START + np.sort(random.integers(SECONDS, size=rows)))
            section += 'time = "time"\n'
            section += "".join(f'foreign_keys.{each} = "{each}"\n' for each in PARENTS)
        columns |= {
            column: cells(stype, rows)
            for column, stype in STYPES[name].items()
            if column not in columns
        }
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
        plain.append(section + 'columns.x = "x"\n')
        frames.append(section + "".join(f'stypes.{n} = "{of}"\n' for n, of in STYPES[name].items()))
    (folder / FRAMES_SPEC).write_text("\n".join(frames))
    (folder / "graph.toml").write_text("\n".join(plain))


def cells(stype: str, rows: int) -> pa.Array:
    """Numbers, words or lists of words, of which one in twenty is null."""
    random = np.random.default_rng(1)
    words, is_null = pa.array([f"word {each}" for each in range(50)]), random.random(rows) < 0.05
    if stype == "numerical":
        return pa.array(random.lognormal(size=rows), mask=is_null)
    if stype == "categorical":
        return words.take(pa.array(random.integers(len(words), size=rows), mask=is_null))
    offsets = np.cumsum([0, *random.integers(6, size=rows) * ~is_null])
    items = words.take(random.integers(len(words), size=offsets[-1]))
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array(is_null))


def shop(data: Path, scale: float = 1.0, has_hub: bool = False) -> Path:
    """The folder with the tables and their `graph.toml`, which is written if need be."""
    name = "shop-with-hub" if has_hub else "shop"
    folder = (data / (name if scale == 1 else f"{name}-{scale:g}")).absolute()
    if not (folder / "graph.toml").exists():
        write_shop(folder, scale, has_hub)
    return folder


class Arrivals:
    """The rows that follow those of the shop with a hub, at the same pace."""

    def __init__(self, scale: float) -> None:
        self.counts = {name: num_rows(name, scale) for name in TABLES}
        self._now, self._pace = START + SECONDS, SECONDS / self.counts["txn"]
        self._random = np.random.default_rng(2)

    def take(self, rows: int) -> dict[str, pa.Table]:
        """The next transactions, and the customers that are new with them."""
        random, first, seconds = self._random, dict(self.counts), round(rows * self._pace) + 1
        added = {"customer": max(1, round(rows * NEW_CUSTOMER_SHARE)), "txn": rows}
        columns = {}
        for name, count in added.items():
            ids = first[name] + np.arange(count)
            columns[name] = {"id": ids, "x": features(name, count, random)}
            self.counts[name] += count
        returning = random.integers(first["customer"], size=rows - added["customer"])
        delays = random.integers(MOST_SECONDS_LATE, size=rows) * (random.random(rows) < LATE_SHARE)
        columns["txn"] |= {
            "customer": random.permutation(np.append(returning, columns["customer"]["id"])),
            "merchant": draw_merchants(rows, first["merchant"], True, random),
            "time": timestamps(self._now + np.sort(random.integers(seconds, size=rows)) - delays),
        }
        self._now += seconds
        return {name: pa.table(each) for name, each in columns.items()}


def build_flags(folder: Path) -> list[str]:
    return [f"--spec={folder / 'graph.toml'}"]
