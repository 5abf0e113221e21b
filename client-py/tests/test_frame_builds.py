"""Stores from tables, from `TensorFrame`s and from RelBench's databases, beside their makers'."""

import json

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import torch
from relational_support import (
    CUT,
    KEYS,
    STYPES,
    assert_same_frame,
    assert_same_graph,
    assert_same_stats,
    database,
    embed_text,
    embedder_config,
    pd,
    reference,
    shop,
    shop_store,  # noqa: F401
    stype_dict,
    their_graph,
    torch_frame,
)
from support import Server, with_engine
from torch_frame import TensorFrame
from torch_frame.data import Dataset, MultiEmbeddingTensor, MultiNestedTensor
from torch_geometric.data import Data

NO_EDGES = torch.empty(2, 0, dtype=torch.int64)


def built(source, tmp_path, **options):
    hopfeed.build(source, tmp_path / "store", overwrite=True, **options)
    return with_engine(tmp_path / "store")


def of_shop(source, tmp_path, **options):
    return built(
        source, tmp_path, col_to_stype_dict=stype_dict(), text_embedder=embed_text, **options
    )


def test_a_database_gives_relbenchs_graph(shop_store):  # noqa: F811
    with with_engine(shop_store) as data:
        assert_same_graph(data, *reference())


def test_fit_until_keeps_the_future_out_of_the_statistics(tmp_path):
    tables, _ = shop()
    txns, stypes = tables["txn"], stype_dict()["txn"]
    past = Dataset(txns[txns.paid_at <= CUT], stypes).materialize()
    with of_shop(database(tables), tmp_path, fit_until=CUT) as data:
        assert_same_stats(data.col_stats["txn"], past.col_stats)
        assert_same_frame(data["txn"].tf[:], past.convert_to_tensor_frame(txns))
        assert data["txn"].tf[-5:].get_col_feat("channel").tolist() == [[-1]] * 5
        assert_same_stats(data.col_stats["product"], reference()[1]["product"])


def write_spec(folder, table, file, stypes):
    lines = [f"[nodes.{table}]", f'file = "{file}"', "id = false"]
    (folder / "graph.toml").write_text(
        "\n".join(lines + [f"stypes.{k} = {v}" for k, v in stypes.items()])
    )
    return folder / "graph.toml"


@pytest.mark.parametrize("format", ["csv", "parquet"])
@pytest.mark.parametrize("table", ["customer", "product"])
def test_a_spec_gives_pytorch_frames_frame(table, format, tmp_path):
    rows, stypes = shop()[0][table], {k: json.dumps(v) for k, v in STYPES[table].items()}
    if format == "csv" and table == "customer":
        # A CSV file cannot tell these from missing values.
        rows["region"] = rows.region.replace({"": "east", "NA": "west"})
        rows["interests"] = rows.interests.map(
            lambda each: "|".join(each) if each else None
        ).astype(object)
        stypes["interests"] = '{ stype = "multicategorical", separator = "|" }'
    if format == "csv" and table == "product":
        rows.assign(vector=rows.vector.map(np.ndarray.tolist)).to_csv(
            tmp_path / "rows", index=False
        )
    else:
        getattr(rows, f"to_{format}")(tmp_path / "rows", index=False)
    separator = "|" if (format, table) == ("csv", "customer") else None
    theirs = Dataset(
        rows, stype_dict()[table], col_to_sep=separator, col_to_text_embedder_cfg=embedder_config()
    ).materialize()
    spec = write_spec(tmp_path, table, "rows", stypes)
    with built(spec, tmp_path, partitions=4, text_embedder=embed_text) as data:
        assert_same_frame(data[table].tf[:], theirs.tensor_frame)
        assert_same_stats(data.col_stats[table], theirs.col_stats)


def one_table(columns, stypes, time=None):
    from relbench.base import Database, Table

    db = Database({"t": Table(pd.DataFrame(columns), {}, None, time)})
    return db, stype_dict({"t": stypes})


def test_columns_without_values_have_pytorch_frames_defaults(tmp_path):
    from torch_frame.data.stats import compute_col_stats

    kinds = ["numerical", "categorical", "multicategorical", "sequence_numerical", "timestamp"]
    db, stypes = one_table({each: [None] * 3 for each in kinds}, {each: each for each in kinds})
    nothing = pd.Series([np.nan] * 3)
    with built(db, tmp_path, col_to_stype_dict=stypes) as data:
        expected = {name: compute_col_stats(nothing, each) for name, each in stypes["t"].items()}
        assert_same_stats(data.col_stats["t"], expected)
        row = {str(stype): each for stype, each in data["t"].tf[1].feat_dict.items()}
    assert row["numerical"].isnan().all()
    assert row["categorical"].tolist() == [[-1]]
    assert row["timestamp"].tolist() == [[[-1] * 7]]
    assert row["multicategorical"].values.tolist() == [-1]
    assert row["sequence_numerical"].offset.tolist() == [0, 0]


def test_awkward_columns_are_read_as_by_relbench(tmp_path):
    dates = pd.Series(pd.to_datetime(["1969-12-31 23:59:59.5", None, "2024-02-29 23:30:00.9"] * 2))
    columns = {
        "when": dates.astype("M8[ns]").dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        "time": pd.Series(["02/01/2020", "03/13/2021", None] * 2, dtype=object),
        'a,b..c/"0"': pd.array([1, 2, 3] * 2, "Int64"),
        "0": pd.Categorical(["x", "y", "y", "y", None, "x"]),
        "share": [0.5, 0.5, 0.5, np.nan, 2.0, 2.0],
        "gaps": pd.Series([[1.0, np.nan], [], None, [np.inf], [2.0], [3.0]], dtype=object),
        "count": [5, 6, 7, 8, 9, 10],
    }
    kinds = ["timestamp"] * 2 + ["numerical"] + ["categorical"] * 2
    kinds += ["sequence_numerical", "text_embedded"]
    db, stypes = one_table(columns, dict(zip(columns, kinds, strict=True)), "when")
    with built(db, tmp_path, col_to_stype_dict=stypes, text_embedder=embed_text) as data:
        assert_same_graph(data, *their_graph(db, stypes))


def test_times_are_seconds_in_any_unit(tmp_path):
    times = pd.Series(pd.to_datetime(["2024-01-01 00:00:01", None]))
    for cells in (
        times.astype("M8[s]"),
        times.astype("M8[us]"),
        ["2024-01-01T01:00:01+01:00", None],
    ):
        db, stypes = one_table({"at": cells}, {}, "at")
        with built(db, tmp_path, col_to_stype_dict=stypes) as data:
            assert data["t"].time.tolist() == [1_704_067_201, -9_223_372_037]


def test_upto_keeps_its_own_time_and_no_null(tmp_path):
    times = pd.Series(pd.to_datetime(["2024-01-01 00:00:01", "2024-01-01 00:00:02", None]))
    db, stypes = one_table({"at": times.astype("M8[ns]")}, {}, "at")
    for upto, count in (("2024-01-01T01:00:01+01:00", 1), ("2999-01-01", 2)):
        with built(db, tmp_path, col_to_stype_dict=stypes, upto=upto) as data:
            assert data.num_nodes == count


def reviewed_shop():
    """Reviews refer to transactions, of which a cut removes some."""
    tables, _ = shop()
    tables["visit"].loc[:3, "seen_at"] = pd.NaT
    tables["review"] = pd.DataFrame(
        {"txn_id": np.arange(0, 900, 9), "stars": np.arange(100) % 5 * 0.5}
    )
    # PyTorch Frame takes these only as Python's lists, and Parquet gives arrays.
    tables["product"] = tables["product"].drop(columns="sizes")
    stypes = STYPES | {"review": {"stars": "numerical"}}
    stypes["product"] = {name: each for name, each in STYPES["product"].items() if name != "sizes"}
    return tables, KEYS | {"review": (None, None, {"txn_id": "txn"})}, stypes


def write_data_set(folder, tables, keys):
    from relbench.manifest import DatasetManifest, TableSpec

    specs = {name: TableSpec(*keys[name]) for name in tables}
    DatasetManifest("shop", "2023-06-01", str(CUT), tables=specs).save(folder / "manifest.yaml")
    (folder / "db").mkdir()
    for name, rows in tables.items():
        rows.to_parquet(folder / "db" / f"{name}.parquet", index=False, row_group_size=170)
    return pytest.importorskip("relbench.load").RelBenchDataset(folder)


def of_cut(db, stypes):
    """PyTorch Frame takes the labels of a data frame's rows for their positions."""
    for table in db.table_dict.values():
        table.df = table.df.reset_index(drop=True)
    return their_graph(db, stype_dict(stypes))


@pytest.mark.parametrize("way", ["folder", "data set", "all rows", "older files", "database"])
def test_relbenchs_files_give_the_graph_of_get_db(way, tmp_path, monkeypatch):
    monkeypatch.setattr("hopfeed._program.relbench_tables._BATCH_ROWS", 128)
    tables, keys, stypes = reviewed_shop()
    keys = dict(sorted(keys.items()))
    tables = {name: tables[name] for name in keys}
    data_set = write_data_set(tmp_path, tables, keys)
    expected = of_cut(data_set.get_db(way != "all rows"), stypes)
    source, options = {
        "folder": (tmp_path, {}),
        "data set": (data_set, {}),
        "all rows": (str(tmp_path), {"upto": False}),
        "older files": (tmp_path / "db", {"upto": CUT}),
        "database": (data_set.get_db(False), {"upto": str(CUT)}),
    }[way]
    if way == "older files":
        names = ("pkey_col", "time_col", "fkey_col_to_pkey_table")
        for name, rows in tables.items():
            metadata = dict(zip(names, map(json.dumps, keys[name]), strict=True))
            table = pa.Table.from_pandas(rows).replace_schema_metadata(metadata)
            parquet.write_table(table, source / f"{name}.parquet")
        with pytest.raises(hopfeed.ArgumentError, match=r"test timestamp.*pass it as upto"):
            hopfeed.build(source, tmp_path / "store")
    options |= {"col_to_stype_dict": stype_dict(stypes), "text_embedder": embed_text}
    with built(source, tmp_path, **options) as data:
        assert_same_graph(data, *expected)
        assert (data["txn"].num_nodes == 900) == (way == "all rows")


def test_stypes_are_by_default_relbenchs_proposal(tmp_path):
    from relbench.modeling.utils import get_stype_proposal

    tables, _ = shop(txns=1500)
    tables = {name: tables[name] for name in ("customer", "product", "txn")}
    tables["product"] = tables["product"][["product_id", "price", "title"]]
    tables["customer"] = tables["customer"].drop(columns="interests")
    data_set = write_data_set(tmp_path, tables, KEYS)
    db = data_set.get_db()
    expected = their_graph(db, get_stype_proposal(db))
    for source in (tmp_path, db):
        before = np.random.get_state()[1].copy()
        with built(source, tmp_path, text_embedder=embed_text) as data:
            assert_same_graph(data, *expected)
        assert np.array_equal(np.random.get_state()[1], before)


@pytest.mark.parametrize(
    ("table", "column", "value", "problem"),
    [
        ("customer", "customer_id", 7, "does not number its rows"),
        ("txn", "product_id", 40, "has the key 40, and 'product' has 40 rows"),
        ("txn", "product_id", -1, "has the key -1"),
        ("customer", "region", 5, "'region' of 'customer' has no one type"),
    ],
)
def test_a_broken_database_is_refused(table, column, value, problem, tmp_path):
    tables, _ = shop()
    tables[table].loc[0, column] = value
    with pytest.raises(hopfeed.ArgumentError, match=problem):
        of_shop(database(tables), tmp_path)
    assert not list(tmp_path.iterdir())


def test_arguments_that_do_not_fit_are_refused(tmp_path):
    db, store = database(shop()[0]), tmp_path / "store"
    for stypes, problem in [
        ({"customer": {}}, "lacks 'product'"),
        (STYPES | {"txn": {"tip": "numerical"}}, "has no column 'tip'"),
        (STYPES | {"txn": {"channel": "text_tokenized"}}, "text_tokenized, which cannot be stored"),
    ]:
        with pytest.raises(hopfeed.ArgumentError, match=problem):
            hopfeed.build(db, store, col_to_stype_dict=stypes)
    with pytest.raises(hopfeed.ArgumentError, match="fit_until is for a database"):
        hopfeed.build(reference()[0], store, fit_until=CUT)
    with pytest.raises(hopfeed.ArgumentError, match="no folder of RelBench's"):
        hopfeed.build(tmp_path, store)


def test_a_graphs_frames_come_back_exactly(tmp_path):
    graph, stats = reference()
    with built(graph, tmp_path, partitions=2) as data:
        for name, frame in graph.tf_dict.items():
            assert_same_frame(data[name].tf[:], frame, sets_in_order=True)
        assert_same_stats({"t": data.col_stats["txn"]["paid_at"]}, {"t": stats["txn"]["paid_at"]})
        assert torch.equal(data["txn"].time, graph["txn"].time)


def lists(*rows, dtype=torch.int64):
    cells = [[torch.tensor(cell, dtype=dtype) for cell in row] for row in rows]
    return MultiNestedTensor.from_tensor_mat(cells)


def frame_of(**tensors):
    """Its features are not in the order of their names."""
    tensors = {torch_frame.stype(name): each for name, each in tensors.items()}
    names = {s: [f"{s} {9 - n}" for n in range(each.size(1))] for s, each in tensors.items()}
    return TensorFrame(tensors, names)


VECTORS = MultiEmbeddingTensor.from_tensor_list(
    [torch.tensor([[1.0, np.nan], [2, 3]]), torch.ones(2, 1), torch.rand(2, 3)]
)
WHOLE = frame_of(
    numerical=torch.tensor([[np.nan, 1e-30], [-np.inf, 2]]),
    categorical=torch.tensor([[-1, 9, -1], [0, 3, -1]]),
    multicategorical=lists([[5, 0, 2], []], [[-1], [1]]),
    sequence_numerical=lists([[np.nan], [1, 1]], [[], [2]], dtype=torch.float32),
    timestamp=torch.tensor([[[1969, 11, 30, 2, 23, 59, 59]], [[-1] * 7]]),
    embedding=VECTORS,
)


@pytest.mark.parametrize(
    "frame",
    [WHOLE, frame_of(embedding=VECTORS), WHOLE[torch.arange(0)]],
    ids=["all", "one", "empty"],
)
def test_a_plain_graph_keeps_its_frames_order(frame, tmp_path):
    edges = torch.tensor([[0, 1, 1], [1, 0, 1]]) if len(frame) else NO_EDGES
    with built(Data(tf=frame, edge_index=edges, y=torch.arange(len(frame))), tmp_path) as data:
        assert_same_frame(data.tf[:], frame, sets_in_order=True)
        assert len(data.col_stats) == data.num_features == frame.num_cols
        for batch in hopfeed.NeighborLoader(data, [2]) if len(frame) else ():
            assert_same_frame(batch.tf, frame[batch.n_id], sets_in_order=True)


@pytest.mark.parametrize(
    ("frame", "problem"),
    [
        (frame_of(text_tokenized=lists([[1]], [[2]])), "text_tokenized features of tf cannot be"),
        (frame_of(numerical=torch.ones(2, 1).double()), "of torch.float32; convert them"),
        (frame_of(categorical=torch.tensor([[0], [-2]])), "has the code -2"),
        (frame_of(multicategorical=lists([[1, 1]], [[2]])), "a code twice"),
        (frame_of(multicategorical=lists([[1, -1]], [[2]])), "-1 among others"),
        (frame_of(timestamp=torch.tensor([[[2023, 1, 29, 3, 0, 0, 0]]] * 2)), "which is no time"),
        (TensorFrame(WHOLE.feat_dict, WHOLE.col_names_dict, torch.ones(2)), "has a y"),
    ],
)
def test_a_frame_that_would_change_is_refused(frame, problem, tmp_path):
    with pytest.raises(hopfeed.ArgumentError, match=problem):
        hopfeed.build(Data(tf=frame, edge_index=NO_EDGES), tmp_path / "store")


@pytest.mark.parametrize("other", [("yyxx", 4), ("xxyy", 3)], ids=["words", "statistics"])
def test_replicas_differ_by_more_than_their_codes(other, tmp_path):
    for name, (words, last) in (("a", ("xxyy", 4)), ("b", other)):
        db, stypes = one_table(
            {"word": list(words), "at": range(1, 5)}, {"word": "categorical"}, "at"
        )
        hopfeed.build(db, tmp_path / name / "store", col_to_stype_dict=stypes, fit_until=last)
    refusal = pytest.raises(hopfeed.GraphChangedError, match=r"the features of t/tf\.categorical")
    with Server(tmp_path / "a/store") as one, Server(tmp_path / "b/store") as two, refusal:
        hopfeed.connect([one.uri, two.uri])


def test_tables_are_no_graph_but_a_graphs_arrays_may_be_tables(tmp_path):
    import pandas as pd

    edges = pd.DataFrame([[0, 1], [1, 2]])
    for tables in (edges, {"txn": edges}):
        with pytest.raises(hopfeed.ArgumentError, match="hopfeed init"):
            hopfeed.build(tables, tmp_path / "g")
    hopfeed.build({"edge_index": edges}, tmp_path / "g")
    with hopfeed.open(tmp_path / "g") as data:
        assert data.num_edges == 2
