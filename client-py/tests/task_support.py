"""A shop of three tables with times in seconds, and what each seed may see of it."""

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import Server

START, DAY = 1_700_000_000, 86_400
BUYS = ("customer", "buys", "product")
_rng = np.random.default_rng(0)
# Read as numbers, these would be other ids.
CUSTOMERS = np.array([f"{each:03}" for each in _rng.permutation(200)[:30]])
PRODUCTS = 1000 + _rng.permutation(20)
LAUNCHED = START + DAY * _rng.integers(-20, 20, 20)
BUYER, BOUGHT = _rng.integers(0, 30, 300), _rng.integers(0, 20, 300)
PAID = np.maximum(START + _rng.integers(0, 60 * DAY, 300), LAUNCHED[BOUGHT])

# A task's rows. Each customer has several, and the times have 50, 30 and 10.
WHO = _rng.integers(0, 30, 90)
WHEN = START + DAY * _rng.permutation(np.repeat([20, 30, 40], [50, 30, 10]))
LABELS = _rng.random(90)
NEXT = [np.sort(_rng.permutation(20)[: _rng.integers(1, 4)]) for _ in WHO]

SPEC = """
[nodes.customer]
file = "customer.parquet"
id = "id"
columns.y = "age"
stypes.age = "numerical"

[nodes.product]
file = "product.parquet"
id = "id"
time = "launched"
stypes = {}

[nodes.txn]
file = "txn.parquet"
id = false
time = "paid"
foreign_keys = { buyer = "customer", bought = "product" }
stypes = {}
"""


def dates(seconds):
    return np.asarray(seconds).astype("datetime64[s]")


def build_shop(folder, name="shop", head=""):
    tables = {
        "customer": {"id": CUSTOMERS, "age": np.arange(30.0)},
        "product": {"id": PRODUCTS, "launched": dates(LAUNCHED)},
        "txn": {"buyer": CUSTOMERS[BUYER], "bought": PRODUCTS[BOUGHT], "paid": dates(PAID)},
    }
    for table, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{table}.parquet")
    (folder / "shop.toml").write_text(head + SPEC)
    hopfeed.build(folder / "shop.toml", folder / name, partitions=3)
    return folder / name


@pytest.fixture(scope="session")
def shop_server(tmp_path_factory):
    with Server(build_shop(tmp_path_factory.mktemp("shop"))) as server:
        yield server


@pytest.fixture
def shop(shop_server):
    with shop_server.view() as data:
        yield data


def entity_rows():
    return {"customer": CUSTOMERS[WHO], "at": dates(WHEN), "spend": LABELS}


def link_task(data):
    rows = entity_rows() | {"next": [PRODUCTS[each] for each in NEXT]}
    return hopfeed.TaskTable(
        data, rows, "customer", id="customer", label="next", target_type="product"
    )


def seen(batch, seed):
    """The transactions in a seed's subgraph."""
    return sorted(np.asarray(batch["txn"].n_id)[np.asarray(batch["txn"].batch) == seed].tolist())


def past(keys, node, until, since=-np.inf):
    """The transactions whose key in `keys` is this node, within these times."""
    return np.flatnonzero((keys == node) & (until >= PAID) & (since <= PAID)).tolist()


def check_past(batch, node_type):
    """After one hop at full fan-out, each seed has all of its past and nothing else."""
    seeds, keys = batch[node_type], BUYER if node_type == "customer" else BOUGHT
    assert len(seeds.seed_time) == seeds.batch_size
    for seed, time in enumerate(seeds.seed_time.tolist()):
        assert seen(batch, seed) == past(keys, int(seeds.n_id[seed]), time)


def pyg_shop():
    """With the names and the order that RelBench gives its graph."""
    import torch
    from torch_geometric.data import HeteroData

    data = HeteroData()
    data["customer"].num_nodes = 30
    for name, times in (("product", LAUNCHED), ("txn", PAID)):
        data[name].update({"time": torch.tensor(times), "num_nodes": len(times)})
    for key, other, ends in (("buyer", "customer", BUYER), ("bought", "product", BOUGHT)):
        edges = torch.tensor(np.stack([np.arange(300), ends]))
        data["txn", f"f2p_{key}", other].edge_index = edges
        data[other, f"rev_f2p_{key}", "txn"].edge_index = edges.flip(0)
    return data


def subgraphs(batch):
    """A disjoint batch's nodes and edges, whatever their order."""
    rows = {
        key: list(zip(batch[key].batch.tolist(), batch[key].n_id.tolist(), strict=True))
        for key in batch.node_types
    }
    edges = {
        key: sorted((rows[key[0]][a], rows[key[2]][b]) for a, b in ends.T.tolist())
        for key, ends in batch.edge_index_dict.items()
    }
    return {key: sorted(each) for key, each in rows.items()} | edges
