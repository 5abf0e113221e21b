"""`loader.export_request`, sent by stock pyarrow."""

import json

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pytest
from hopfeed import ArgumentError, BlockLoader, LinkNeighborLoader, NeighborLoader
from new_rows_support import COUNTS, KNOWS, PAYS, START, append, build_payments, later
from sampling_support import once
from shard_support import Group, copy_shards
from support import Server, cli

pytestmark = once

TIMED = {"time_attr": {"txn": "time"}}
# What a batch calls a tensor of the reply, if that is another name.
NAMES = {"sampled/batch": "batch", "seed/time": "seed_time", "scale/x": "x_scale"}


@pytest.fixture
def data(payments_server):
    with payments_server.connect() as data:
        yield data


def loader_of(data, seeds="txn", **options):
    return NeighborLoader(data, [3, 2], seeds, **{"seed": 3, "node_columns": ["x", "y"]} | options)


def exchange(server, command, rows):
    """The reply's tensors, by their type and name."""
    with flight.connect(server.uri) as client:
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(command))
        with writer:
            writer.begin(rows.schema)
            writer.write_table(rows, max_chunksize=2)
            writer.done_writing()
            table = reader.read_all()
    tensors = {}
    for field in table.schema:
        about = {key.decode(): value.decode() for key, value in field.metadata.items()}
        owner = about.get("node_type") or tuple(about["edge_type"].split("/"))
        values = table[field.name].combine_chunks().flatten().to_numpy()
        tensors[owner, about["name"]] = values.reshape(json.loads(about["shape"]))
    return tensors


def assert_is_batch(tensors, batch):
    assert {("txn", "x"), ("txn", "n_id"), (PAYS, "edge_index"), (KNOWS, "w")} <= tensors.keys()
    for (owner, name), tensor in tensors.items():
        assert np.array_equal(tensor, batch[owner][NAMES.get(name, name)]), (owner, name)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": 1.0, "weight_attr": "w"},
        {"transfer_dtype": {"x": "int8"}, "dequantize": False},
        TIMED | {"time_window": np.timedelta64(30, "D")},
        TIMED | {"seeds": ("txn", [0]), "input_time": [START]},
    ],
    ids=["plain", "a cache", "int8", "time", "listed times"],
)
def test_the_reply_is_the_batch_of_sample(payments_server, data, options):
    loader, new = loader_of(data, **options), later(1, txn=5)
    batch = loader.sample(new=new)
    assert_is_batch(exchange(payments_server, loader.export_request(new="txn"), new["txn"]), batch)


def test_shards_give_it_too(payments, data, tmp_path):
    loader, new = loader_of(data, **TIMED), later(1, txn=5)
    with Group(copy_shards([payments], tmp_path)) as group:
        shard = group.wait_for("serving").shards[2]
        tensors = exchange(shard, loader.export_request("txn"), new["txn"])
    assert_is_batch(tensors, loader.sample(new=new))


def test_the_request_of_an_open_store_or_of_blocks_works_at_a_server(payments_server):
    with payments_server.open() as data:
        loader, new = BlockLoader(data, [2, 3], "txn"), later(1, txn=5)
        tensors = exchange(payments_server, loader.export_request("txn"), new["txn"])
        input_nodes, _, blocks = loader.sample(new=new)
    assert np.array_equal(tensors["txn", "n_id"], input_nodes["txn"])
    assert np.array_equal(tensors["txn", "seed/y"], blocks[-1].dstnodes["txn"].data["y"])
    amounts = blocks[0].srcnodes["txn"].data["tf"]["amount"]
    assert np.array_equal(tensors["txn", "tf.numerical"][:, 0], amounts)


def test_it_follows_the_newest_version_unless_it_is_pinned(tmp_path):
    store, rows = build_payments(tmp_path), later(1, txn=41)["txn"]
    new = {"txn": rows[40:]}
    with Server(store) as server, server.connect() as old:
        loader = loader_of(old)
        following, pinned = (loader.export_request("txn", pin_version=p) for p in (False, True))
        append(store, {"txn": rows[:40]})
        with server.connect() as newest:
            expected = loader_of(newest).sample(new=new)
        assert expected["txn"].n_id[0] == COUNTS["txn"] + 40
        assert_is_batch(exchange(server, following, new["txn"]), expected)
        assert_is_batch(exchange(server, pinned, new["txn"]), loader.sample(new=new))
    assert cli("compact", store, "--keep=1").returncode == 0
    with Server(store) as server:
        assert_is_batch(exchange(server, following, new["txn"]), expected)
        with pytest.raises(pa.ArrowException, match="version"):
            exchange(server, pinned, new["txn"])


def test_it_does_not_follow_a_new_build(tmp_path):
    def build(count):
        graph = {"x": np.ones((count, 2), "float32"), "edge_index": np.array([[0], [1]])}
        hopfeed.build(graph, tmp_path / "g", overwrite=True)

    build(3)
    rows = pa.table({"x": [[1.0, 2.0]]})
    hopfeed.append(tmp_path / "g", {"nodes": rows})
    hopfeed.append(tmp_path / "g", {"nodes": rows})
    with Server(tmp_path / "g") as server:
        with hopfeed.open(tmp_path / "g", version=2) as data:
            command = hopfeed.NeighborLoader(data, [2]).export_request("nodes")
        assert exchange(server, command, rows)["node", "n_id"].tolist() == [5]
        build(4)
        server.connect().close()
        with pytest.raises(pa.ArrowException, match="built anew"):
            exchange(server, command, rows)


def test_a_bad_row_is_named(payments_server, data):
    rows = later(1, txn=3)["txn"]
    with pytest.raises(pa.ArrowInvalid, match='table "txn", row 3'):
        exchange(
            payments_server,
            loader_of(data).export_request("txn"),
            pa.concat_tables([rows, rows[:1]]),
        )


def test_a_small_table_cannot_stand_for_a_huge_one(payments_server, data):
    rows = later(1, txn=200)["txn"]
    ids = pa.DictionaryArray.from_arrays(np.zeros(200, "int8"), ["x" * (1 << 20)])
    rows = rows.set_column(rows.schema.get_field_index("id"), "id", ids)
    with pytest.raises(pa.ArrowInvalid, match="stand for far more"):
        exchange(payments_server, loader_of(data).export_request("txn"), rows)


def test_what_needs_this_process_is_refused(data):
    history = [None, {"customer": hopfeed.History(data, "h", 2, node_type="customer")}]
    weights = {KNOWS: np.ones(data[KNOWS].num_edges)}
    for loader, problem in (
        (loader_of(data, transform=print), "transform runs in this process"),
        (loader_of(data, fixed_shapes=True), "fixed_shapes"),
        (loader_of(data, weight_attr=weights), "only this process holds"),
        (BlockLoader(data, [2, 2], "txn", history=history), "History"),
        (loader_of(data, "customer"), "this loader's are of 'customer'"),
        (loader_of(data, {"customer": [0], "txn": [0]}), "nodes of one type"),
        (LinkNeighborLoader(data, [2], PAYS), "nodes of one type"),
    ):
        with pytest.raises(ArgumentError, match=problem):
            loader.export_request("txn")
    with pytest.raises(ArgumentError, match='no single table "txns"'):
        loader_of(data).export_request("txns")
    with pytest.raises(ArgumentError, match="the name of a table"):
        loader_of(data).export_request(later(1, txn=1))
    data["customer"].x = np.ones((COUNTS["customer"], 2))
    with pytest.raises(ArgumentError, match=r"\['x'\], which only this process holds"):
        loader_of(data).export_request("txn")
