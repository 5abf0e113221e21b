"""The synthetic shop graph: customers, merchants, and timed transactions with two foreign keys."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# By table, its rows and its features.
TABLES = {"customer": (200_000, 8), "merchant": (20_000, 8), "txn": (5_000_000, 16)}
PARENTS = ("customer", "merchant")
START, SECONDS = 1_700_000_000, 365 * 86_400

# `graph.toml` stores `x` alone, and this spec the features below.
FRAMES_SPEC = "frames.toml"
STYPES = {
    "customer": {"x": "embedding", "age": "numerical", "country": "categorical"},
    "merchant": {"x": "embedding", "tags": "multicategorical"},
    "txn": {"x": "embedding", "amount": "numerical", "channel": "categorical", "time": "timestamp"},
}


def num_rows(table: str, scale: float) -> int:
    return max(1, round(TABLES[table][0] * scale))


def write_shop(folder: Path, scale: float) -> None:
    """`graph.toml` is written last, so it marks a whole folder."""
    random, plain, frames = np.random.default_rng(0), [], []
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, width) in TABLES.items():
        rows = num_rows(name, scale)
        x = pa.FixedSizeListArray.from_arrays(random.random(rows * width, np.float32), width)
        columns = {"id": np.arange(rows), "x": x.cast(pa.list_(pa.float32()))}
        section = f'[nodes.{name}]\nfile = "{name}.parquet"\nid = "id"\n'
        if name == "txn":
            customers, merchants = (num_rows(parent, scale) for parent in PARENTS)
            columns["customer"] = random.integers(customers, size=rows)
            columns["merchant"] = (random.random(rows) ** 3 * merchants).astype(int)
            times = START + np.sort(random.integers(SECONDS, size=rows))
            columns["time"] = (times * 1000).astype("datetime64[ms]")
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


def shop(data: Path, scale: float = 1.0) -> Path:
    """The folder with the tables and their `graph.toml`, which is written if need be."""
    folder = (data / ("shop" if scale == 1 else f"shop-{scale:g}")).absolute()
    if not (folder / "graph.toml").exists():
        write_shop(folder, scale)
    return folder


def build_flags(folder: Path) -> list[str]:
    return [f"--spec={folder / 'graph.toml'}"]
