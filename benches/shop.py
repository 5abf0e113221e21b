"""The synthetic shop graph: customers, merchants, and timed transactions with two foreign keys."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# By table, its rows and its features.
TABLES = {"customer": (200_000, 8), "merchant": (20_000, 8), "txn": (5_000_000, 16)}
PARENTS = ("customer", "merchant")
START, SECONDS = 1_700_000_000, 365 * 86_400


def num_rows(table: str, scale: float) -> int:
    return max(1, round(TABLES[table][0] * scale))


def write_shop(folder: Path, scale: float) -> None:
    """The spec is written last, so it marks a whole folder."""
    random, spec = np.random.default_rng(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, width) in TABLES.items():
        rows = num_rows(name, scale)
        x = pa.FixedSizeListArray.from_arrays(random.random(rows * width, np.float32), width)
        columns = {"id": np.arange(rows), "x": x.cast(pa.list_(pa.float32()))}
        spec.append(f'[nodes.{name}]\nfile = "{name}.parquet"\nid = "id"\ncolumns.x = "x"')
        if name == "txn":
            customers, merchants = (num_rows(parent, scale) for parent in PARENTS)
            columns["customer"] = random.integers(customers, size=rows)
            columns["merchant"] = (random.random(rows) ** 3 * merchants).astype(int)
            times = START + np.sort(random.integers(SECONDS, size=rows))
            columns["time"] = (times * 1000).astype("datetime64[ms]")
            spec.append('time = "time"')
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    for parent in PARENTS:
        spec.append(f'[edges."txn/of/{parent}"]\nfile = "txn.parquet"\nreverse = true')
        spec.append(f'source = "id"\ntarget = "{parent}"')
    (folder / "graph.toml").write_text("\n".join(spec))


def shop(data: Path, scale: float = 1.0) -> Path:
    """The folder with the tables and their `graph.toml`, which is written if need be."""
    folder = (data / ("shop" if scale == 1 else f"shop-{scale:g}")).absolute()
    if not (folder / "graph.toml").exists():
        write_shop(folder, scale)
    return folder


def build_flags(folder: Path) -> list[str]:
    return [f"--spec={folder / 'graph.toml'}"]
