"""`sample(new=...)` gives what an append would, at a server, in this process and at shards."""

from concurrent.futures import ThreadPoolExecutor

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch
from hopfeed import (
    ArgumentError,
    BlockLoader,
    LimitError,
    LinkBlockLoader,
    LinkNeighborLoader,
    NeighborLoader,
    NotFoundError,
)
from new_rows_support import (
    COUNTS,
    KNOWS,
    PAYS,
    START,
    appended,
    later,
    same,
    subgraphs,
)
from sampling_support import once
from shard_support import Group, copy_shards
from support import cli

pytestmark = once

DAY = np.timedelta64(1, "D")
TIMED = {"time_attr": {"txn": "time"}}
WITHOUT_MERCHANTS = {KNOWS: [2, 2], PAYS: [2, 2], ("customer", "txn"): [1, 1]}
WITHOUT_MERCHANTS |= {("txn", "merchant"): [0, 0], ("merchant", "txn"): [0, 0]}
OF_NODES = {
    "plain": {},
    "all neighbours": {"fanouts": [-1, -1]},
    "replacement": {"replace": True},
    "disjoint": {"disjoint": True},
    "labor": {"method": "labor"},
    "weights": {"weight_attr": "w"},
    "time": TIMED,
    "a column of times": TIMED | {"input_time": "time", "time_strict": True},
    "the latest": TIMED | {"temporal_strategy": "last", "time_window": 30 * DAY},
    "int8": {"transfer_dtype": "int8", "dequantize": False},
    "int4": {"transfer_dtype": "int4"},
    "a cache": {"cache": 0.5},
    "a full cache": {"cache": 1.0, "transfer_dtype": "int8"},
    "a cache of int4": {"cache": 0.5, "transfer_dtype": "int4"},
    "fixed shapes": {"fixed_shapes": True, "node_columns": ["x", "y"]},
}
NODE_LOADERS = {
    **{name: (NeighborLoader, options) for name, options in OF_NODES.items()},
    **{f"blocks, {name}": (BlockLoader, OF_NODES[name]) for name in ("time", "fixed shapes")},
    "aggregate": (NeighborLoader, {"aggregate": "mean", "fanouts": WITHOUT_MERCHANTS}),
    "induced": (NeighborLoader, {"subgraph_type": "induced"}),
    "bidirectional": (NeighborLoader, {"subgraph_type": "bidirectional", "disjoint": True}),
    "seed edges": (NeighborLoader, {"seed_edges": True}),
    "no hop": (NeighborLoader, {"fanouts": []}),
    "history": (BlockLoader, {"history": ["x", None]}),
}
OF_LINKS = {
    "plain": {},
    "exclusion": {"exclude": "reverse", "disjoint": True},
    "negatives": {"neg_sampling": "binary", "strict_negatives": True},
    "time": TIMED | {"edge_label_time": []},
}


@pytest.fixture(scope="module")
def shards(payments, tmp_path_factory):
    with Group(copy_shards([payments], tmp_path_factory.mktemp("shards"))) as group:
        yield group.wait_for("serving").shards[1]


@pytest.fixture(params=["connect", "open", "shards"])
def anywhere(request, payments_server):
    is_sharded = request.param == "shards"
    start = (
        request.getfixturevalue("shards").connect
        if is_sharded
        else getattr(payments_server, request.param)
    )
    with start() as data:
        yield data


@pytest.fixture
def data(payments_server):
    with payments_server.view() as data:
        yield data


@pytest.fixture(scope="module")
def cases(payments, tmp_path_factory):
    """Random rows, each with a view of the store after their append."""
    made = []
    for seed in range(3):
        counts = np.random.default_rng(seed).integers([1, 0, 0], [12, 4, 9]) if seed else [1, 0, 0]
        new = later(seed, **dict(zip(("txn", "customer", "knows"), map(int, counts), strict=True)))
        store = appended(payments, new, tmp_path_factory.mktemp("appended"))
        made.append((new, hopfeed.open(store, format="numpy")))
    yield made
    for _, view in made:
        view.close()


def loader_of(data, kind=NeighborLoader, seeds="txn", fanouts=(3, 2), **options):
    return kind(data, fanouts, seeds, seed=3, **options)


def ids_of(new):
    return new["txn"]["id"].to_pylist()


@pytest.mark.parametrize("name", NODE_LOADERS)
def test_new_rows_give_the_batch_that_their_append_would(anywhere, cases, name):
    kind, options = NODE_LOADERS[name]
    for new, after in cases:
        # Fixed shapes grow with a loader's calls, so both start anew.
        loader, expected = (loader_of(each, kind, **options) for each in (anywhere, after))
        same(loader.sample(new=new), expected.sample(ids=ids_of(new)))
        mixed = [1007, *ids_of(new)[::-1], 1000]
        same(loader.sample(ids=mixed, new=new), expected.sample(ids=mixed))


@pytest.mark.parametrize("kind", [LinkNeighborLoader, LinkBlockLoader])
@pytest.mark.parametrize("name", OF_LINKS)
def test_so_do_they_for_links(anywhere, cases, kind, name):
    options, none = OF_LINKS[name], (PAYS, np.empty((2, 0), np.int64))
    time = START + 60 * DAY if "time_attr" in options else None
    loader = loader_of(anywhere, kind, none, **options)
    for new, after in cases:
        ids = [[*ids_of(new), 1000], [*new["txn"]["customer"].to_pylist(), "c3"]]
        expected = loader_of(after, kind, none, **options).sample(ids=ids, time=time)
        same(loader.sample(ids=ids, time=time, new=new), expected)


@pytest.mark.parametrize("kind", [NeighborLoader, BlockLoader])
def test_and_for_seeds_of_several_types(anywhere, cases, kind):
    seeds = {"customer": [0], "txn": [0]}
    loader = loader_of(anywhere, kind, seeds)
    for new, after in cases:
        ids = {"txn": ids_of(new), "customer": new["txn"]["customer"].to_pylist()}
        same(loader.sample(ids=ids, new=new), loader_of(after, kind, seeds).sample(ids=ids))
    with pytest.raises(ArgumentError, match="name the seeds with ids="):
        loader.sample(new=new)


def test_and_in_pygs_batches_with_their_frames(payments_server, cases):
    pytest.importorskip("torch_frame")
    new, after = cases[1]
    with payments_server.view() as data:
        batch = loader_of(data, format="pyg").sample(new=new)
    expected = loader_of(after, format="pyg").sample(ids=ids_of(new))
    for name in ("txn", "customer"):
        assert batch[name].pop("tf") == expected[name].pop("tf")
    same(batch, expected)


def test_a_stored_seed_sees_the_new_rows_in_that_call_alone(anywhere):
    new, loader = later(1, txn=40), loader_of(anywhere, seeds="customer", fanouts=[-1])
    customer = new["txn"]["customer"][0].as_py()
    before, during = loader.sample(ids=[customer]), loader.sample(ids=[customer], new=new)
    rows = np.flatnonzero(np.array(new["txn"]["customer"]) == customer)
    assert set(during["txn"].n_id) == {*before["txn"].n_id, *(COUNTS["txn"] + rows)}
    same(loader.sample(ids=[customer]), before)


def test_the_nodes_that_only_a_key_names_can_be_the_seeds(data):
    rows = later(1, txn=3)["txn"]
    new = {"txn": replaced(rows, merchant=["m1", "m8", "m9"])}
    loader = loader_of(data, seeds="merchant", fanouts=[-1])
    batch = loader.sample(new=new)
    assert (batch["merchant"].batch_size, batch["merchant"].n_id.tolist()) == (2, [3, 4])
    assert batch["txn"].n_id.tolist() == [COUNTS["txn"] + 1, COUNTS["txn"] + 2]


@pytest.mark.parametrize("options", [{"disjoint": True}, TIMED], ids=["disjoint", "time"])
def test_a_seeds_subgraph_does_not_depend_on_the_others(anywhere, cases, options):
    loader = loader_of(anywhere, fanouts=[2, 2, 2], **options)
    ids = [1000 + 7 * row for row in range(12)]
    alone = [subgraphs(loader.sample(ids=[each]))[0] for each in ids]
    assert subgraphs(loader.sample(ids=ids)) == alone
    assert subgraphs(loader.sample(ids=ids[::-1])) == alone[::-1]
    assert subgraphs(loader.sample(list(range(12)))) == alone
    new, after = cases[1]
    expected = loader_of(after, fanouts=[2, 2, 2], **options)
    one_by_one = [subgraphs(expected.sample(ids=[each]))[0] for each in ids_of(new)]
    assert subgraphs(loader.sample(new=new)) == one_by_one


def test_a_new_seed_has_the_time_of_its_row_unless_one_is_given(data, cases):
    new, after = cases[1]
    ids, own = ids_of(new), new["txn"]["paid_at"].to_numpy()
    listed = {"seeds": ("txn", [0]), "input_time": [START]} | TIMED
    loader, expected = loader_of(data, **listed), loader_of(after, **listed)
    same(loader.sample(new=new), expected.sample(ids=ids, time=own))
    same(loader.sample(ids=ids[::-1], new=new), expected.sample(ids=ids[::-1], time=own[::-1]))
    for time in (START + 50 * DAY, own + DAY):
        same(loader.sample(new=new, time=time), expected.sample(ids=ids, time=time))
    with pytest.raises(ArgumentError, match="needs one too; pass time"):
        loader.sample(ids=[*ids, 1000], new=new)
    with pytest.raises(ArgumentError, match=f"one for each of the {len(ids)} seeds"):
        loader.sample(new=new, time=[START] * (len(ids) + 1))


@pytest.mark.parametrize("keeps_whole", [False, True])
def test_a_cache_neither_keeps_nor_serves_the_rows_of_a_request(payments_server, keeps_whole):
    with payments_server.view(format="torch") as data:
        if keeps_whole:
            data.to("cpu", "x")
        loader = loader_of(data, cache=None if keeps_whole else 1.0, node_columns=["x"])
        stored = loader.sample([5])
        assert loader.stats.fill_bytes
        # All have the same node number.
        for new in (later(seed, txn=1) for seed in range(3)):
            assert loader.sample(new=new)["txn"].x[0].tolist() == new["txn"]["x"][0].as_py()
        same(loader.sample([5]), stored)


def test_threads_get_the_batches_of_their_own_rows(data):
    loader, calls = loader_of(data, **TIMED), [later(seed, txn=1) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(lambda new: loader.sample(new=new), calls))
    for new, batch in zip(calls, batches, strict=True):
        same(batch, loader.sample(new=new))


def test_a_call_by_id_is_one_round_trip(payments_server, monkeypatch):
    with payments_server.connect() as data:
        loader, new = loader_of(data), later(1, txn=2)
        expected = loader.sample(ids=[1000, *ids_of(new)], new=new)
        for name in ("action", "prepare", "get"):
            monkeypatch.delattr(hopfeed._transport.connection.Calls, name)
        same(loader.sample(ids=[1000, *ids_of(new)], new=new), expected)


def test_rows_may_be_of_any_kind_of_table_and_lack_their_labels(data):
    loader, rows = loader_of(data), later(1, txn=3)["txn"]
    expected = loader.sample(new={"txn": rows})
    in_parts = pa.concat_tables([rows[:1], rows[1:]])
    for each in (rows.to_pylist(), rows.to_pydict(), rows.to_batches()[0], in_parts):
        same(loader.sample(new={"txn": each}), expected)
    unlabelled = loader.sample(new={"txn": rows.drop_columns("verdict")})
    assert unlabelled["txn"].y[:3].tolist() == [-1] * 3
    assert np.array_equal(unlabelled["txn"].x, expected["txn"].x)


def test_a_table_of_edges_may_be_named_by_its_tuple(data):
    loader, rows = loader_of(data, seeds="customer", fanouts=[-1]), later(1, knows=3)["knows"]
    ids = rows["other"].to_pylist()
    same(loader.sample(ids=ids, new={KNOWS: rows}), loader.sample(ids=ids, new={"knows": rows}))


@pytest.mark.parametrize(
    "hidden", [("txn", "amount"), ("txn", "channel"), ("customer", "age"), ("customer", "tags")]
)
def test_a_hidden_feature_may_be_null(data, hidden):
    (table, name), new = hidden, later(1, txn=3, customer=2)
    loader = loader_of(data.remove_columns([hidden]))
    rows = [row | {name: None} for row in new[table].to_pylist()]
    same(loader.sample(new=new | {table: rows}), loader.sample(new=new))


def test_a_new_class_has_the_next_code_and_the_view_does_not_learn_it(data):
    new = {"txn": replaced(later(1, txn=2)["txn"], verdict=["unheard of", "fraud"])}
    assert loader_of(data).sample(new=new)["txn"].y[:2].tolist() == [2, 1]
    assert data["txn"].class_names() == ["fine", "fraud"]


def test_assigned_values_come_for_stored_rows_and_are_refused_for_new_ones(data):
    new = later(1, txn=1)
    data["customer"].score = np.arange(COUNTS["customer"]) / 2
    batch = loader_of(data).sample(new=new)
    assert np.array_equal(batch["customer"].score, batch["customer"].n_id / 2)
    for store, count in ((data["txn"], COUNTS["txn"]), (data["customer", "txn"], COUNTS["txn"])):
        store.mine = np.ones(count)
        with pytest.raises(
            ArgumentError, match=r"'mine' was assigned .* no values for the new rows"
        ):
            loader_of(data).sample(new=new)
        del store.mine
    data["txn"].y = np.zeros(COUNTS["txn"])
    with pytest.raises(ArgumentError, match="'y' was assigned"):
        loader_of(data, BlockLoader).sample(new=new)
    assert loader_of(data, BlockLoader).sample(ids=[1000], new=new)[1]["txn"].tolist() == [0]


def test_weights_of_this_process_hold_only_for_types_without_new_rows(data):
    weights = {KNOWS: np.asarray(data[KNOWS].w[:])}
    loader, new = loader_of(data, weight_attr=weights), later(1, txn=2)
    same(loader.sample(new=new), loader_of(data, weight_attr="w").sample(new=new))
    with pytest.raises(ArgumentError, match="no values for the new rows"):
        loader.sample(new=later(1, txn=2, knows=1))


def test_a_history_serves_only_types_without_new_nodes(payments_server):
    with payments_server.view(format="torch") as data:
        history = hopfeed.History(data, "h", 2, node_type="customer")
        history.write(np.arange(30), torch.arange(60.0).view(-1, 2))
        loader = loader_of(data, BlockLoader, history=[None, {"customer": history}])
        rows = loader.sample(new=later(1, txn=2))[2][1].srcnodes["customer"].data
        assert torch.equal(rows["history"][:, 0], 2.0 * rows["_ID"])
        with pytest.raises(ArgumentError, match="no rows for the nodes that are new"):
            loader.sample(new=later(1, txn=2, customer=1))


def test_new_links_of_a_split_see_what_they_would_after_their_append(tmp_path):
    def edges(pairs, splits):
        sources, targets = zip(*pairs, strict=True)
        masks = {
            f"{name}_mask": [each == name for each in splits] for name in ("train", "val", "test")
        }
        return pa.table({"src": sources, "dst": targets} | masks)

    rng = np.random.default_rng(0)
    pairs = [(f"n{a}", f"n{b}") for a in range(12) for b in range(a)]
    stored = edges(pairs, rng.choice(["train", "val", "test"], len(pairs)))
    parquet.write_table(stored, tmp_path / "edges.parquet")
    flags = [f"--edge-column={name}={name}" for name in stored.column_names[2:]]
    done = cli("build", "links", "--edges=edges.parquet", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    new = {"edges": edges([("n1", "n20"), ("n2", "n20"), ("n3", "n20")], ["train", "val", "test"])}
    stores = tmp_path / "links", appended(tmp_path / "links", new, tmp_path / "after")
    with (
        hopfeed.open(stores[0], format="numpy") as data,
        hopfeed.open(stores[1], format="numpy") as after,
    ):
        for source, seen in (("n2", 1), ("n3", 2)):
            ids = [[source], ["n20"]]
            loader, expected = (LinkNeighborLoader(v, [-1], v.test_mask) for v in (data, after))
            batch = loader.sample(ids=ids, new=new)
            same(batch, expected.sample(ids=ids))
            assert (batch.e_id >= len(pairs)).sum() == seen


def replaced(table, **columns):
    return pa.table({name: table[name] for name in table.column_names} | columns)


@pytest.mark.parametrize(
    ("columns", "problem"),
    [
        ({"id": [1, 2, 1]}, 'row 2: .*"?1"?'),
        ({"id": [1, 1007, 3]}, "row 1: .*1007"),
        ({"customer": ["c1", "c2", "nobody"]}, "row 2: .*nobody"),
        ({"amount": ["1", "much", "3"]}, "row 1: .*amount"),
        ({"x": [[1.0] * 24, [1.0] * 24, [1.0]]}, "row 2: .*x"),
    ],
    ids=["a repeated id", "a stored id", "a dangling key", "no number", "a short list"],
)
def test_a_bad_row_is_named_with_its_table(anywhere, columns, problem):
    loader, new = loader_of(anywhere), later(1, txn=3, knows=2)
    before = loader.sample(new=new)
    with pytest.raises(ArgumentError, match=f'table "txn", {problem}'):
        loader.sample(new=new | {"txn": replaced(new["txn"], **columns)})
    same(loader.sample(new=new), before)


def test_other_bad_input_is_named(data):
    loader, rows = loader_of(data), later(1, txn=3)["txn"]
    for new, problem in (
        (rows, "new is a dict from a table's name to its rows"),
        ({"txn": 3}, "the table 'txn' is a int"),
        ({"payments": rows}, 'no single table "payments"; choose from'),
        ({"txn": rows.drop_columns("amount")}, 'table "txn": .*"amount"'),
        ({"txn": rows[:0]}, "the new rows of their type, and there are none"),
        ({}, "the new rows of their type, and there are none"),
        (later(1, knows=1), "the new rows of their type, and there are none"),
    ):
        with pytest.raises(ArgumentError, match=problem):
            loader.sample(new=new)
    with pytest.raises(NotFoundError, match='"5"'):
        loader.sample(ids=[5], new={"txn": rows})
    with pytest.raises(ArgumentError, match="new has no table of 'txn'"):
        loader_of(data, **TIMED).sample(new=later(1, knows=1), time=START)
    with pytest.raises(ArgumentError, match="name the seeds with ids="):
        LinkNeighborLoader(data, [2], PAYS).sample(new={"txn": rows})


def test_a_request_has_at_most_ten_thousand_new_rows(anywhere):
    loader, new = loader_of(anywhere, fanouts=[1]), later(1, txn=10_000)
    assert loader.sample(new=new)["txn"].batch_size == 10_000
    with pytest.raises(LimitError, match=r"10,?000"):
        loader.sample(new=new | later(1, knows=1))
