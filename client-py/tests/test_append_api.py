"""`hopfeed.append` with each form of rows that a script may hold."""

import copy

import hopfeed
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch
from hopfeed._base.arrow import arrow_table
from support import cli, needs_pyg, random_graph

SPEC = """
[nodes.customer]
file = "customer.parquet"
id = "customer_id"
columns = { y = "kind", x = "x" }
[nodes.txn]
file = "txn.parquet"
id = "txn_id"
time = "paid_at"
columns = { paid_at = "paid_at", amount = "amount" }
foreign_keys = { customer_id = "customer" }
"""
DAY = np.datetime64("2024-01-01", "s")
PAID = ("txn", "f2p_customer_id", "customer")
NEW = {
    "txn_id": ["t9", "t3"],
    "customer_id": [20, None],
    "paid_at": [(DAY + 9).item(), (DAY - 9).item()],
    "amount": [7.5, 8.5],
}


def opened(path, **options):
    return hopfeed.open(path, format="numpy", threads=1, **options)


@pytest.fixture
def shop(tmp_path):
    customers = {"customer_id": [10, 20], "kind": ["shop", "web"], "x": [[1.0, 2], [3.0, 4]]}
    txns = {"txn_id": ["t0", "t5"], "customer_id": [10, 20], "amount": [1.5, 2.5]}
    parquet.write_table(pa.table(customers), tmp_path / "customer.parquet")
    parquet.write_table(pa.table(txns | {"paid_at": DAY + np.arange(2)}), tmp_path / "txn.parquet")
    (tmp_path / "shop.toml").write_text(SPEC)
    hopfeed.build(tmp_path / "shop.toml", tmp_path / "shop")
    return tmp_path / "shop"


def as_files(folder):
    for row in range(2):
        parquet.write_table(pa.table(NEW)[row : row + 1], folder / f"{row}.parquet")
    return [folder / "0.parquet", str(folder / "1.parquet")]


FORMS = {
    "table": lambda _: pa.table(NEW),
    "batch": lambda _: pa.record_batch(NEW),
    "reader": lambda _: pa.table(NEW).to_reader(1),
    "columns": lambda _: NEW,
    "rows": lambda _: pa.table(NEW).to_pylist(),
    "frame with floats for keys": lambda _: pd.DataFrame(NEW, index=[7, 3]),
    "nullable frame": lambda _: pd.DataFrame(NEW).convert_dtypes(),
    "frame by its key": lambda _: pd.DataFrame(NEW).set_index("txn_id"),
    "frame of categories": lambda _: pd.DataFrame(NEW).astype({"txn_id": "category"}),
    "files": as_files,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_table_gives_the_same_rows(shop, tmp_path, form):
    assert hopfeed.append(shop, {"txn": FORMS[form](tmp_path)}) == 2
    with opened(shop) as data:
        txns = data["txn"].lookup(["t0", "t5", "t9", "t3"])
        assert txns[:2].tolist() == [0, 1]
        assert data["txn"].amount[txns].tolist() == [1.5, 2.5, 7.5, 8.5]
        assert (data["txn"].paid_at[txns] // 10**9 - DAY.astype(int)).tolist() == [0, 1, 9, -9]
        assert data[PAID].edge_index[:].tolist() == [txns[:3].tolist(), [0, 1, 1]]
    assert not list(tmp_path.glob(".hopfeed-*"))


def test_columns_come_from_arrays_and_files_beside_their_table(shop, tmp_path):
    np.save(tmp_path / "x.npy", np.full((1, 2), 7.0))
    for key, x in ((30, torch.full((1, 2), 5.0)), (5, tmp_path / "x.npy")):
        hopfeed.append(shop, {"customer": [{"customer_id": key, "kind": "app"}]}, columns={"x": x})
    with opened(shop) as data:
        assert data["customer"].x[2:].tolist() == [[5, 5], [7, 7]]
        assert data["customer"].class_names() == ["shop", "web", "app"]
        assert data["customer"].original_ids(range(4)).tolist() == [10, 20, 30, 5]


def test_a_known_id_needs_update_and_a_name_is_appended_once(shop):
    rows = {"customer": {"customer_id": [20], "kind": ["shop"], "x": np.zeros((1, 2))}}
    with pytest.raises(hopfeed.BuildError, match="update=True"):
        hopfeed.append(shop, rows)
    assert hopfeed.append(shop, rows, update=True, name="monday") == 2
    assert hopfeed.append(shop, {"txn": NEW}, name="tuesday") == 3
    assert hopfeed.append(shop, rows, name="monday") == 2
    with opened(shop) as data, opened(shop, version=1) as first:
        assert (data.version, data["customer"].x[1].tolist()) == (3, [0, 0])
        assert first["customer"].x[1].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"txn_id": ["t9", "t9"]}, r"the table 'txn', row 1 \(counted from 0\): .*t9"),
        ({"customer_id": [10, 99]}, r"the table 'txn', row 1 \(counted from 0\): .*99"),
        ({"amount": ["1", "much"]}, r"the table 'txn', row 1 \(counted from 0\): .*much"),
        ({"amount": None}, r"the table 'txn': .*amount"),
    ],
)
def test_a_refusal_names_the_table_and_the_row_and_changes_nothing(shop, change, cause):
    table = {name: cells for name, cells in (NEW | change).items() if cells}
    customers = [{"customer_id": 30, "kind": "app", "x": [0.0, 0.0]}]
    with pytest.raises(hopfeed.BuildError, match=f"^{cause}") as refusal:
        hopfeed.append(shop, {"customer": customers, "txn": pd.DataFrame(table)})
    assert "hopfeed" not in str(refusal.value)
    assert str(refusal.value).count("the table") == 1
    with opened(shop) as data:
        assert (data.version, data.num_nodes) == (1, 4)


@pytest.mark.parametrize(
    ("tables", "options", "error", "cause"),
    [
        (pa.table(NEW), {}, hopfeed.ArgumentError, "pass a dict by type"),
        ({}, {}, hopfeed.ArgumentError, "no tables"),
        ({"txns": NEW}, {}, hopfeed.BuildError, "choose from"),
        ({3: NEW}, {}, hopfeed.ArgumentError, "names no table"),
        ({"txn": 3}, {}, hopfeed.ArgumentError, "'txn' is a int"),
        ({"txn": {"txn_id": "t9"}}, {}, hopfeed.ArgumentError, r"one row as \[row\]"),
        ({"txn": NEW | {"amount": [1]}}, {}, hopfeed.ArgumentError, "'amount'.* has 1 rows"),
        ({"txn": NEW | {"amount": [1, "a"]}}, {}, hopfeed.ArgumentError, "no one type"),
        ({"txn": "absent.csv"}, {}, hopfeed.BuildError, "absent.csv"),
        ({"txn": NEW}, {"name": 3}, hopfeed.ArgumentError, "name is some text"),
        ({"txn": NEW}, {"columns": {"amount": [1.0]}}, hopfeed.BuildError, "amount"),
        ({"edge_index": [[0], [1]]}, {}, hopfeed.ArgumentError, "several types"),
    ],
)
def test_bad_arguments_are_named(shop, tables, options, error, cause):
    with pytest.raises(error, match=cause):
        hopfeed.append(shop, tables, **options)


def test_an_append_to_no_store_makes_no_folder(tmp_path):
    with pytest.raises(hopfeed.BuildError, match="does not exist"):
        hopfeed.append(tmp_path / "no/store", {"txn": NEW})
    assert not list(tmp_path.iterdir())


def test_no_rows_make_no_version(shop):
    assert hopfeed.append(shop, {"txn": pd.DataFrame(NEW)[:0]}) == 1
    assert hopfeed.append(shop, {"txn": []}) == 1


def test_rows_have_the_same_keys():
    row = {"id": "t1", "card": "c1"}
    assert arrow_table([row, {"card": None, "id": "t2"}], "t")["id"].to_pylist() == ["t1", "t2"]
    for other, cause in (
        ({"id": "t2"}, "lacks 'card'"),
        ({"id": "t2", "crad": "c1"}, "lacks 'card' and has 'crad'"),
        (row | {"more": 1}, "has 'more'"),
    ):
        with pytest.raises(hopfeed.ArgumentError, match=f"row 2 of the table 't' {cause}, "):
            arrow_table([row, row, other], "t")


@pytest.mark.parametrize("unit", ["Y", "D", "h", "m", "s"])
def test_dates_may_have_any_unit(shop, unit):
    times = np.array(["2025-07-03T01:02:03", "2026-01-01"], f"M8[{unit}]")
    for ids, cells in (("ab", times), ("cd", list(times))):
        hopfeed.append(shop, {"txn": NEW | {"txn_id": list(ids), "paid_at": cells}})
        with opened(shop) as data:
            assert data["txn"].paid_at[-2:].tolist() == times.astype("M8[ns]").tolist()


def test_a_new_class_is_a_warning(shop):
    with pytest.warns(UserWarning, match="app") as warned:
        hopfeed.append(shop, {"customer": [{"customer_id": 30, "kind": "app", "x": [0.0, 0.0]}]})
    assert warned[0].filename == __file__


def test_cells_keep_their_values():
    frame = pd.DataFrame({"list": [[1.0, np.nan], np.nan], "key": [2**63 + 1, None]}, dtype=object)
    table = arrow_table(frame, "t")
    assert str(table["list"].to_pylist()) == "[[1.0, nan], None]"
    assert table["key"].to_pylist() == [2**63 + 1, None]
    cube = torch.arange(12).reshape(2, 2, 3)
    for cells in (cube, cube.bfloat16(), list(cube), np.asfortranarray(cube.numpy())):
        assert arrow_table({"x": cells}, "t")["x"].to_pylist() == cube.tolist()
    with pytest.raises(hopfeed.ArgumentError, match="two columns 'a'"):
        arrow_table(pd.DataFrame([[1, 2]], columns=["a", "a"]), "t")


def as_data(attributes):
    from torch_geometric.data import Data

    return Data(**{name: torch.from_numpy(value) for name, value in attributes.items()})


@pytest.mark.parametrize("form", [dict, pytest.param(as_data, marks=needs_pyg)])
# With two edges, an edge_index reads both ways, and there are as many as new nodes.
@pytest.mark.parametrize("edges", [2, 9])
def test_a_graph_from_memory_takes_more_of_its_attributes(tmp_path, form, edges):
    old, new = random_graph(20, 50), random_graph(2, edges, seed=1)
    new["edge_index"] = np.random.default_rng(0).integers(17, 22, (2, edges))
    hopfeed.build(form(old), tmp_path / "g")
    hopfeed.append(tmp_path / "g", form(new))
    only_edges = {name: new[name] for name in ("edge_index", "edge_attr")}
    hopfeed.append(tmp_path / "g", form(only_edges))
    with opened(tmp_path / "g") as data:
        for name in old:
            parts = [each[name] for each in (old, new, only_edges) if name in each]
            assert np.array_equal(data[name][:], np.concatenate(parts, int(name == "edge_index")))
    with pytest.raises(hopfeed.NotFoundError, match="no column 'z'"):
        hopfeed.append(tmp_path / "g", form(new | {"z": new["y"]}))
    with pytest.raises(hopfeed.BuildError, match="22"):
        hopfeed.append(
            tmp_path / "g", form(only_edges | {"edge_index": new["edge_index"] * 0 + 22})
        )


@pytest.mark.parametrize("ids", [[1, 2, 3], [2, 0, 1]])
def test_node_numbers_are_not_taken_for_other_ids(tmp_path, ids):
    parquet.write_table(pa.table({"id": ids}), tmp_path / "n.parquet")
    parquet.write_table(pa.table({"src": [1], "dst": [2]}), tmp_path / "e.parquet")
    cli("build", "g", "--nodes=n.parquet", "--edges=e.parquet", cwd=tmp_path).check_returncode()
    edges = {"edge_index": [[2], [1]]}
    for tables in (edges, {"edges": edges}, {("node", "to", "node"): edges}):
        with pytest.raises(hopfeed.ArgumentError, match="by their original ids"):
            hopfeed.append(tmp_path / "g", tables)
    assert hopfeed.append(tmp_path / "g", {"edges": {"src": [2], "dst": [1]}}) == 2


@needs_pyg
def test_a_hetero_data_takes_another(tmp_path):
    from torch_geometric.data import HeteroData

    def part(value, edges):
        data = HeteroData()
        data["paper"].x = torch.full((2, 3), value, dtype=torch.bfloat16)
        data["author"].num_nodes = 1
        data["author", "writes", "paper"].edge_index = torch.tensor(edges)
        return data

    hopfeed.build(part(1, [[0], [1]]), tmp_path / "g")
    hopfeed.append(tmp_path / "g", part(2, [[1, 0], [0, 3]]))
    hopfeed.append(tmp_path / "g", {"paper": {"n_id": [0], "x": torch.zeros(1, 3)}}, update=True)
    with opened(tmp_path / "g") as data:
        assert data["paper"].x[:, 0].tolist() == [0, 1, 2, 2]
        assert data["author"].num_nodes == 2
        assert data["writes"].edge_index[:].tolist() == [[0, 1, 0], [1, 0, 3]]


@pytest.fixture(scope="module")
def relational():
    pytest.importorskip("relbench")
    import relational_support

    return relational_support


def halves(tables):
    """The later rows repeat the earlier ones' values, so that they bring no new category."""
    later = copy.deepcopy(tables)
    for name in ("customer", "product", "txn"):
        later[name][f"{name}_id"] += len(tables[name])
    later["txn"]["customer_id"] += 3
    return later, {name: pd.concat([tables[name], later[name]]) for name in tables}


@pytest.mark.parametrize("form", ["database", "frames"])
def test_a_database_takes_its_later_rows(relational, tmp_path, form):
    tables = relational.shop(30, 15, 60)[0]
    if form == "database":
        tables["txn"]["paid_at"] = tables["txn"]["paid_at"].dt.tz_localize("Asia/Tokyo")
    later, whole = halves(tables)
    embedder = {"text_embedder": relational.embedder_config(7)}
    for name, source in (("grown", tables), ("whole", whole)):
        database, stypes = relational.database(source), relational.stype_dict()
        hopfeed.build(database, tmp_path / name, col_to_stype_dict=stypes, **embedder)
    rows = relational.database(later) if form == "database" else later

    with pytest.raises(hopfeed.BuildError, match=r"'customer'.*embedding.about.*text_embedder"):
        hopfeed.append(tmp_path / "grown", rows)
    with pytest.raises(hopfeed.ArgumentError, match=r"\[30, 3\], not \[30, 20\]"):
        hopfeed.append(tmp_path / "grown", rows, text_embedder=lambda t: np.ones((len(t), 3)))
    hopfeed.append(tmp_path / "grown", rows, **embedder)
    with hopfeed.open(tmp_path / "grown") as grown, hopfeed.open(tmp_path / "whole") as built:
        for name in tables:
            relational.assert_same_frame(grown[name].tf[:], built[name].tf[:])
        for name in ("txn", "visit"):
            assert torch.equal(grown[name].time[:], built[name].time[:])
        for key in built.edge_types:
            assert torch.equal(grown[key].edge_index[:], built[key].edge_index[:])
    with pytest.raises(hopfeed.BuildError, match=r"'customer'.*30"):
        hopfeed.append(tmp_path / "grown", rows, **embedder)


def test_a_databases_keys_and_clocks_hold_for_plain_frames(relational, tmp_path):
    tables, path = relational.shop(30, 15, 60)[0], tmp_path / "shop"
    hopfeed.build(relational.database(tables), path, col_to_stype_dict=relational.stype_dict())
    row = tables["txn"][:1].assign(txn_id=60)
    zoned = row.assign(paid_at=row["paid_at"].dt.tz_localize("Asia/Tokyo"))
    for rows, cause in ((row.assign(txn_id=61), 'next one, "60"'), (zoned, "local clock")):
        with pytest.raises(hopfeed.BuildError, match=cause):
            hopfeed.append(path, {"txn": rows})
    hopfeed.append(path, {"txn": tables["txn"][3:4].assign(amount=-1.0)}, update=True)
    with hopfeed.open(path) as data:
        assert data["txn"].num_nodes == 60
        assert data["txn"].tf[3:4].get_col_feat("amount").item() == -1


def test_a_tensor_frame_fits_only_a_store_that_was_built_from_one(relational, tmp_path):
    from torch_geometric.data import HeteroData

    database = relational.database(relational.shop(30, 15, 60)[0])
    graph = relational.their_graph(database)[0]
    later = HeteroData()
    later["customer"].tf = graph["customer"].tf[:7]
    hopfeed.build(graph, tmp_path / "frames")
    hopfeed.append(tmp_path / "frames", later)
    with hopfeed.open(tmp_path / "frames") as data:
        relational.assert_same_frame(data["customer"].tf[30:], data["customer"].tf[:7])
    hopfeed.build(database, tmp_path / "tables", col_to_stype_dict=relational.stype_dict())
    with pytest.raises(hopfeed.ArgumentError, match="append the table's own rows"):
        hopfeed.append(tmp_path / "tables", later)
