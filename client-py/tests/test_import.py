"""`hopfeed build --from`, on OGB and GraphBolt folders that the tests write."""

import gzip
import json

import hopfeed
import numpy as np
import pytest
from stored import EDGES, NODES, assert_store_holds, read_store
from support import cli

ENDS = np.array([[0, 3, 1, 3, 2], [1, 1, 2, 0, 2]])
WRITES = np.array([[1, 0], [4, 2]])
NO_EDGES = np.zeros((2, 0), np.int64)
X = np.arange(12, dtype=np.float32).reshape(6, 2) / 4
LABELS = np.array([2, 0, 1, 1, 0, 2])
YEARS = np.arange(2001, 2007)[:, None]
WEIGHTS = np.arange(5, dtype=np.float32)[:, None] + 0.5
SPLITS = {"train": [3, 0], "val": [1], "test": [4]}
MASKS = {f"{name}_mask": np.isin(np.arange(6), ids) for name, ids in SPLITS.items()}


def write(folder, files):
    """Each file's suffix says how its rows or arrays are saved. None stands for no file."""
    for name, content in files.items():
        if content is None:
            continue
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".npz":
            np.savez_compressed(path, **content)
        elif path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".yaml":
            path.write_text(json.dumps(content))
        else:
            text = "".join(",".join(map(str, np.atleast_1d(row))) + "\n" for row in content)
            path.write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    return folder


@pytest.fixture
def built(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run(tmp_path, built):
    """Imports a folder of these files, and returns what the build said."""

    def run(files, *flags, name="set", status=0):
        done = cli("build", built, "--from", write(tmp_path / name, files), "--overwrite", *flags)
        assert done.returncode == status, done.stderr
        assert status == 0 or not built.exists()
        return done.stderr

    return run


def left_out(log):
    return [line for line in log.splitlines() if "is left out" in line]


def ogb_split(folder, splits=SPLITS):
    return {f"{folder}/{name.replace('val', 'valid')}.csv.gz": ids for name, ids in splits.items()}


OGB_BARE = {
    "raw/edge.csv.gz": ENDS.T,
    "raw/num-node-list.csv.gz": [6],
    "raw/num-edge-list.csv.gz": [5],
}
OGB_TEXT = OGB_BARE | {
    "raw/node-feat.csv.gz": X,
    "raw/node-label.csv.gz": LABELS,
    "raw/node_year.csv.gz": YEARS,
    "raw/edge-feat.csv.gz": np.hstack([WEIGHTS, -WEIGHTS]),
    "raw/edge_weight.csv.gz": WEIGHTS,
    **ogb_split("split/time"),
}
OGB_ARRAYS = {
    "raw/data.npz": {
        "edge_index": ENDS,
        "num_nodes_list": [6],
        "num_edges_list": [5],
        "node_feat": X,
        "node_year": YEARS,
        "edge_feat": np.hstack([WEIGHTS, -WEIGHTS]),
        "edge_weight": WEIGHTS,
    },
    "raw/node-label.npz": {"node_label": LABELS[:, None]},
    **ogb_split("split/time"),
}
PAPERS = {"num_nodes": 6, "x": X, "y": LABELS[:, None], "node_year": YEARS} | MASKS
CITES = {"edge_index": ENDS, "edge_attr": np.hstack([WEIGHTS, -WEIGHTS]), "edge_weight": WEIGHTS}

OGB_TYPED_TEXT = ogb_split("split/time/paper") | {
    "split/time/nodetype-has-split.csv.gz": [["author", "paper", "venue"], [False, True, False]],
    "raw/num-node-dict.csv.gz": [["paper", "author", "venue"], [6, 3, 2]],
    "raw/nodetype-has-label.csv.gz": [["author", "paper", "venue"], [False, True, False]],
    "raw/triplet-type-list.csv.gz": [["paper", "cites", "paper"], ["author", "writes", "paper"]],
    "raw/node-feat/paper/node-feat.csv.gz": X,
    "raw/node-feat/paper/node_year.csv.gz": YEARS,
    "raw/node-label/paper/node-label.csv.gz": LABELS,
    "raw/relations/paper___cites___paper/edge.csv.gz": ENDS.T,
    "raw/relations/paper___cites___paper/num-edge-list.csv.gz": [5],
    "raw/relations/paper___cites___paper/edge-feat.csv.gz": CITES["edge_attr"],
    "raw/relations/paper___cites___paper/edge_weight.csv.gz": WEIGHTS,
    "raw/relations/author___writes___paper/edge.csv.gz": WRITES.T,
    "raw/relations/author___writes___paper/num-edge-list.csv.gz": [2],
}
OGB_TYPED_ARRAYS = ogb_split("split/time/paper") | {
    "raw/num_nodes_dict.npz": {"author": [3], "paper": [6], "venue": [2]},
    "raw/num_edges_dict.npz": {"paper___cites___paper": [5], "author___writes___paper": [2]},
    "raw/edge_index_dict.npz": {"paper___cites___paper": ENDS, "author___writes___paper": WRITES},
    "raw/node_feat_dict.npz": {"paper": X},
    "raw/node_year.npz": {"paper": YEARS},
    "raw/node-label.npz": {"paper": LABELS[:, None]},
    "raw/edge_feat_dict.npz": {"paper___cites___paper": CITES["edge_attr"]},
    "raw/edge_weight.npz": {"paper___cites___paper": WEIGHTS},
}
OGB_UNPACKED = {name.removesuffix(".gz"): rows for name, rows in OGB_TEXT.items()}


@pytest.mark.parametrize("files", [OGB_TEXT, OGB_UNPACKED, OGB_ARRAYS], ids=["gz", "csv", "npz"])
def test_a_plain_ogb_folder(run, built, files):
    assert "WARN" not in run(files, name="odd [name]*")
    assert_store_holds(built, {NODES: PAPERS, EDGES: CITES})


@pytest.mark.parametrize("files", [OGB_TYPED_TEXT, OGB_TYPED_ARRAYS], ids=["gz", "npz"])
def test_a_heterogeneous_ogb_folder(run, built, files):
    assert left_out(run(files, "--partitions=2")) == []
    expected = {
        "paper": PAPERS,
        "author": {"num_nodes": 3},
        "venue": {"num_nodes": 2},
        "paper/cites/paper": CITES,
        "author/writes/paper": {"edge_index": WRITES},
    }
    assert_store_holds(built, expected)


@pytest.mark.parametrize(("cwd", "folder"), [(".", "set/raw"), ("set/raw", "."), ("set", "raw/")])
def test_raw_itself_may_be_named(tmp_path, built, cwd, folder):
    write(tmp_path / "set", OGB_TEXT)
    done = cli("build", built, "--from", folder, cwd=tmp_path / cwd)
    assert done.returncode == 0, done.stderr
    assert_store_holds(built, {NODES: PAPERS, EDGES: CITES})


def test_ogb_labels_with_gaps_are_floats(run, built):
    labels = [["1", ""], ["", "0"], *[["0", "1"]] * 4]
    run(OGB_BARE | {"raw/node-label.csv.gz": labels, "raw/species.csv.gz": YEARS})
    y = np.array([[1, np.nan], [np.nan, 0], *[[0, 1]] * 4], np.float32)
    nodes = {"num_nodes": 6, "y": y, "node_species": YEARS}
    assert_store_holds(built, {NODES: nodes, EDGES: {"edge_index": ENDS}})


def test_a_late_gap_is_nan_unless_it_is_filled(run, built):
    files = OGB_BARE | {
        "raw/num-node-list.csv.gz": [2001],
        "raw/node-label.csv.gz": ["1,0"] * 2000 + ["1,"],
    }
    run(files)
    np.testing.assert_array_equal(read_store(built)[NODES]["y"][-1], np.float32([1, np.nan]))
    run(files, "--fill=y=-1")
    assert read_store(built)[NODES]["y"][-2:].tolist() == [[1, 0], [1, -1]]


@pytest.mark.parametrize("file", ["raw/node-label.csv.gz", "raw/node-label.npz"])
@pytest.mark.parametrize(("last", "dtype"), [(2, "int64"), (np.nan, "f4"), (1 / 3, "f4")])
def test_ogb_labels_are_integers_if_all_are_whole(run, built, file, last, dtype):
    labels = np.append(LABELS[:5], last)[:, None].astype(np.float64)
    is_text = file.endswith(".gz")
    run(
        (OGB_TEXT if is_text else OGB_ARRAYS)
        | {file: labels if is_text else {"node_label": labels}}
    )
    np.testing.assert_array_equal(read_store(built)[NODES]["y"], labels.astype(dtype), strict=True)


def test_split_chooses_among_ogbs_splits(run, built):
    files = OGB_TEXT | ogb_split("split/random", {"train": [0, 1], "val": [5], "test": [2]})
    assert '--split with one of ["random", "time"]' in run(files, status=1)
    assert 'no split "scaffold"' in run(files, "--split=scaffold", status=1)
    assert left_out(run(files, "--split=random")) == []
    nodes = read_store(built)[NODES]
    assert [np.flatnonzero(nodes[name]).tolist() for name in MASKS] == [[0, 1], [5], [2]]


def test_what_an_ogb_folder_has_besides_is_reported(run, built):
    extra = ["raw/notes.csv", "split/target/train.pt", "split/target/valid.pt"]
    log = run(OGB_BARE | dict.fromkeys([*extra, "raw/.DS_Store", "mapping/README.md"], b"?"))
    for name, line in zip(extra, left_out(log), strict=True):
        assert name in line
        assert ("pickle" in line) == name.endswith(".pt")
    assert_store_holds(built, {NODES: {"num_nodes": 6}, EDGES: {"edge_index": ENDS}})


@pytest.mark.parametrize(
    ("name", "split", "flags"),
    [
        ("ogbl_collab", "time", []),
        ("ogbn_products_pyg", "time", ["--undirected"]),
        ("copy of ogbl-ddi", "time", []),
        ("renamed", "sales_ranking", []),
    ],
)
def test_a_data_set_that_ogb_mirrors_has_every_row_in_both_directions(
    run, built, name, split, flags
):
    ends = np.array([[0, 1, 1, 3, 2], [1, 0, 2, 0, 2]])
    files = {"raw/edge.csv.gz": ends.T, "raw/edge_weight.csv.gz": WEIGHTS}
    run(OGB_BARE | files | ogb_split(f"split/{split}"), *flags, name=name)
    assert cli("verify", built).returncode == 0
    edges = read_store(built)[EDGES]
    found = np.hstack([edges["edge_index"].T, edges["edge_weight"]])
    expected = np.vstack([np.hstack([way.T, WEIGHTS]) for way in (ends, ends[::-1])])
    assert sorted(found.tolist()) == sorted(expected.tolist())


def test_the_loops_that_ogb_doubles_are_links_and_added_ones_are_not(run, built):
    ends = np.array([[0, 2], [1, 2]])
    files = {"raw/edge.csv.gz": ends.T, "raw/num-edge-list.csv.gz": [2]}
    run(OGB_BARE | files, "--self-loops=add", name="ogbl_ddi")
    with hopfeed.serve(built, format="numpy") as data:
        [batch] = hopfeed.LinkNeighborLoader(data, [1], batch_size=9)
    assert batch.n_id[batch.edge_label_index].T.tolist() == [[0, 1], [2, 2], [1, 0], [2, 2]]


@pytest.mark.parametrize(
    ("files", "causes"),
    [
        ({"notes.txt": b""}, ["raw/edge.csv.gz", "metadata.yaml"]),
        (OGB_BARE | {"raw/num-node-list.csv.gz": [4, 2]}, ["num-node-list", "several graphs"]),
        (OGB_BARE | {"raw/num-node-list.csv.gz": None}, ["num-node-list.csv.gz", "missing"]),
        (OGB_BARE | {"raw/num-node-list.csv.gz": [-6]}, ["num-node-list", '"-6"']),
        (OGB_BARE | {"raw/num-node-list.csv.gz": [3]}, ["edge.csv.gz", '"3"']),
        (OGB_BARE | {"raw/num-edge-list.csv.gz": [7]}, ["edge.csv.gz", "5", "7"]),
        (OGB_BARE | {"raw/edge.csv.gz": [[0, 1, 2]] * 5}, ["edge.csv.gz", "3 columns"]),
        (OGB_BARE | {"raw/node-feat.csv.gz": X[:4]}, ["node-feat.csv.gz", "4", "6"]),
        (OGB_TEXT | {"split/time/valid.csv.gz": None}, ["valid.csv.gz", "missing"]),
        (OGB_TEXT | {"split/time/test.csv.gz": [17]}, ["test.csv.gz", "17"]),
        ({"raw/data.npz": b"PK\3\4"}, ["data.npz", "again"]),
        ({"raw/data.npz": {"edge_index": ENDS}}, ["data.npz/num_nodes_list"]),
        ({"raw/data.npz": {"num_nodes_list": [4, 2]}}, ["several graphs"]),
        (OGB_TYPED_ARRAYS | {"raw/node_year.npz": {"book": YEARS}}, ["node_year.npz", '"book"']),
        (OGB_TYPED_ARRAYS | {"raw/num_nodes_dict.npz": {"paper": [6]}}, ['at "author"']),
        (
            OGB_TYPED_TEXT | {"raw/node-label/paper/node-label.csv.gz": None},
            ["paper/node-label.csv.gz", "missing"],
        ),
    ],
)
def test_a_bad_ogb_folder_is_refused(run, tmp_path, files, causes):
    error = run(files, status=1).rpartition("error: ")[2].replace(str(tmp_path), "")
    assert [cause for cause in causes if cause not in error] == [], error


def entry(path, **keys):
    formats = {"npy": "numpy", "pt": "torch", "csv": "csv"}
    return {"path": path, "format": formats[path.rpartition(".")[2]]} | keys


def feature(domain, name, path, **keys):
    return entry(path, domain=domain, name=name, **keys)


def node_task(name="classify", **keys):
    def item_set(split):
        items = [entry(f"set/{split}-{part}.npy", name=part) for part in ("seeds", "labels")]
        return [{"data": items} | keys]

    sets = {"train_set": "train", "validation_set": "val", "test_set": "test"}
    return {"name": name} | {key: item_set(split) for key, split in sets.items()}


def task_of(name, *items):
    return {"name": name, "train_set": [{"data": list(items)}]}


BOLT_FILES = {
    "cites.csv": ENDS.T,
    "cites.npy": ENDS,
    "writes.npy": WRITES,
    "none.npy": NO_EDGES,
    "x.npy": X,
    "years.npy": YEARS[:, 0],
    "weights.npy": WEIGHTS,
    "set/pairs.npy": ENDS.T,
    **{f"set/{split}-seeds.npy": np.array(ids) for split, ids in SPLITS.items()},
    **{f"set/{split}-labels.npy": LABELS[ids] for split, ids in SPLITS.items()},
}
BOLT_LABELS = np.array([2, 0, -1, 1, 0, -1])
LINK_TASK = task_of("links", entry("set/pairs.npy", name="seeds"))


def bolt(edges="cites.csv", **sections):
    graph = {"nodes": [{"num": 6}], "edges": [entry(edges)]}
    return BOLT_FILES | {"metadata.yaml": {"dataset_name": "papers", "graph": graph} | sections}


def plain_bolt(edges):
    features = [
        feature("node", "feat", "x.npy"),
        feature("node", "year", "years.npy"),
        feature("edge", "feat", "weights.npy"),
    ]
    return bolt(edges, feature_data=features, tasks=[node_task()])


def typed_bolt(cites):
    nodes = [{"type": "paper", "num": 6}, {"type": "author", "num": 3}]
    edges = [
        entry(cites, type="paper:cites:paper"),
        entry("writes.npy", type="author:writes:paper"),
        entry("none.npy", type="author:knows:author"),
    ]
    features = [
        feature("node", "feat", "x.npy", type="paper"),
        feature("edge", "feat", "weights.npy", type="paper:cites:paper"),
    ]
    graph = {"nodes": nodes, "edges": edges}
    return bolt(graph=graph, feature_data=features, tasks=[node_task(type="paper")])


TYPED_GRAPH = typed_bolt("cites.csv")["metadata.yaml"]["graph"]


@pytest.mark.parametrize("edges", ["cites.csv", "cites.npy"])
def test_a_plain_graphbolt_folder(run, built, edges):
    # GraphBolt's copy of this data set has both directions, so nothing asks for --undirected.
    assert "WARN" not in run(plain_bolt(edges), name="ogbn-products")
    expected = {
        NODES: {"num_nodes": 6, "x": X, "year": YEARS, "y": BOLT_LABELS} | MASKS,
        EDGES: {"edge_index": ENDS, "edge_attr": WEIGHTS},
    }
    assert_store_holds(built, expected)


def test_a_heterogeneous_graphbolt_folder(run, built):
    assert left_out(run(typed_bolt("cites.csv"), "--partitions=2")) == []
    expected = {
        "paper": {"num_nodes": 6, "x": X, "y": BOLT_LABELS} | MASKS,
        "author": {"num_nodes": 3},
        "paper/cites/paper": {"edge_index": ENDS, "edge_attr": WEIGHTS},
        "author/writes/paper": {"edge_index": WRITES},
        "author/knows/author": {"edge_index": NO_EDGES},
    }
    assert_store_holds(built, expected)


# With pandas 3, DGL 2.3 cannot read a heterogeneous graph's edges from text.
@pytest.mark.parametrize(
    "files", [plain_bolt("cites.csv"), typed_bolt("cites.npy")], ids=["plain", "typed"]
)
def test_a_store_holds_what_dgl_loads(run, built, tmp_path, files):
    graphbolt = pytest.importorskip("dgl.graphbolt", reason="needs DGL: run `make test-peers`")
    run(files)
    ours = read_store(built)
    theirs = graphbolt.OnDiskDataset(str(tmp_path / "set"), include_original_edge_id=True).load()

    graph = theirs.graph
    targets = np.repeat(np.arange(graph.total_num_nodes), np.diff(graph.csc_indptr))
    ends = np.stack([graph.indices, targets])
    ids = np.asarray(graph.edge_attributes[graphbolt.ORIGINAL_EDGE_ID])
    if graph.edge_type_to_id is None:
        assert np.array_equal(ours[EDGES]["edge_index"][:, ids], ends)
    for name, number in (graph.edge_type_to_id or {}).items():
        starts = [[graph.node_type_offset[graph.node_type_to_id[n]]] for n in name.split(":")[::2]]
        is_of_type = np.asarray(graph.type_per_edge) == number
        edge_index = ours[name.replace(":", "/")]["edge_index"]
        assert edge_index.shape[1] == is_of_type.sum()
        assert np.array_equal(edge_index[:, ids[is_of_type]], ends[:, is_of_type] - starts)

    for domain, owner, name in theirs.feature.keys():  # noqa: SIM118
        plain, feat = (NODES, "x") if domain == "node" else (EDGES, "edge_attr")
        column = ours[(owner or plain).replace(":", "/")][feat if name == "feat" else name]
        assert np.array_equal(column, theirs.feature.read(domain, owner, name))

    [task] = theirs.tasks
    nodes = ours.get("paper") or ours[NODES]
    for mask, items in zip(
        MASKS, [task.train_set, task.validation_set, task.test_set], strict=True
    ):
        seeds, labels = items[:]["paper"] if "paper" in ours else items[:]
        assert np.flatnonzero(nodes[mask]).tolist() == sorted(seeds.tolist())
        assert nodes["y"][seeds.tolist()].tolist() == labels.tolist()


def test_metadata_as_people_write_it(run, built):
    metadata = b"""
numpy: &numpy {format: numpy, in_memory: false}
graph:
  nodes:
    - num: 6  # no type
  edges:
    - {<<: *numpy, path: ../beside/edges.npy}
  feature_data:
    - {<<: *numpy, domain: node, name: year, path: years.npy}
    - {<<: *numpy, domain: edge, name: weight, path: weights.npy}
feature_data:
  - {<<: *numpy, domain: node, name: label, path: x.npy}
  - {<<: *numpy, domain: edge, name: weight, path: weights.npy}
  - {<<: *numpy, domain: edge, name: year, path: weights.npy}
tasks:
"""
    log = run(BOLT_FILES | {"metadata.yaml": metadata, "../beside/edges.npy": ENDS})
    assert 'both have "year"' in log
    expected = {
        NODES: {"num_nodes": 6, "year": YEARS[:, 0], "y": X},
        EDGES: {"edge_index": ENDS, "weight": WEIGHTS, "edge_year": WEIGHTS},
    }
    assert_store_holds(built, expected)


@pytest.mark.parametrize(("saved", "kept"), [("uint8", "int64"), ("bool", "int64"), ("f4", "f4")])
def test_nodes_without_labels_get_minus_one(run, built, saved, kept):
    task = node_task()
    del task["test_set"][0]["data"][1]
    labels = {"set/train-labels.npy": [[1, 0], [0, 1]], "set/val-labels.npy": [[1, 1]]}
    run(bolt(tasks=[task]) | {name: np.array(rows, saved) for name, rows in labels.items()})
    y = np.array([[0, 1], [1, 1], [-1, -1], [1, 0], [-1, -1], [-1, -1]], kept)
    assert_store_holds(
        built, {NODES: {"num_nodes": 6, "y": y} | MASKS, EDGES: {"edge_index": ENDS}}
    )


def test_sets_may_be_empty_or_saved_differently(run, built):
    sets = {
        "set/train-seeds.npy": np.array([[3], [0]], np.int32),
        "set/val-labels.npy": np.array([0], np.int32),
        "set/test-seeds.npy": np.zeros(0, np.int64),
        "set/test-labels.npy": np.zeros(0, np.int64),
    }
    run(bolt(tasks=[node_task()]) | sets)
    nodes = {"num_nodes": 6, "y": [2, 0, -1, 1, -1, -1]} | MASKS | {"test_mask": [False] * 6}
    assert_store_holds(built, {NODES: nodes, EDGES: {"edge_index": ENDS}})


def test_split_chooses_among_graphbolts_node_tasks(run, built):
    other = task_of("other", entry("set/test-seeds.npy", name="seeds"))
    files = bolt(tasks=[LINK_TASK, node_task(), other])
    assert '--split with one of ["classify", "other"]' in run(files, status=1)
    assert 'no task "rank"' in run(files, "--split=rank", status=1)
    assert left_out(run(files, "--split=other")) == []
    nodes = {"num_nodes": 6, "train_mask": MASKS["test_mask"]}
    assert_store_holds(built, {NODES: nodes, EDGES: {"edge_index": ENDS}})
    assert '"links" is left out' in run(files, "--split=links")
    assert list(read_store(built)[NODES]) == ["num_nodes"]


def test_what_a_graphbolt_folder_has_besides_is_reported(run, built):
    task = task_of(
        "classify",
        entry("set/train-seeds.npy", name="seeds"),
        entry("labels.pt", name="labels"),
        entry("years.npy", name="timestamps"),
    )
    task["valid_set"] = node_task()["validation_set"]
    log = run(bolt(tasks=[LINK_TASK, task], feature_data=[feature("graph", "mean", "x.npy")]))
    names = ['"mean"', '"links"', '"valid_set"', "labels.pt", "years.npy"]
    assert [name in line for name, line in zip(names, left_out(log), strict=True)] == [True] * 5
    nodes = {"num_nodes": 6, "train_mask": MASKS["train_mask"]}
    assert_store_holds(built, {NODES: nodes, EDGES: {"edge_index": ENDS}})


@pytest.mark.parametrize(
    ("files", "causes"),
    [
        ({"metadata.yaml": b"graph: {nodes: [{num: many}]}"}, ["metadata.yaml", "num", "line 1"]),
        ({"metadata.yaml": {"graph_topology": {"path": "g.pt"}}}, ["metadata.yaml", "pickle"]),
        (bolt("edges.pt"), ["edges.pt", "numpy.save"]),
        (bolt("absent.npy"), ["absent.npy"]),
        (bolt("set/pairs.npy"), ["pairs.npy", "[5, 2]"]),
        (bolt() | {"cites.csv": [[0, 1, 2]]}, ["cites.csv", "3 columns"]),
        (bolt() | {"cites.csv": [["src", "dst"], [0, 1]]}, ["cites.csv", '"src"']),
        (bolt(feature_data=[feature("node", "feat", "x.pt")]), ["x.pt", "numpy.save"]),
        (bolt(feature_data=[feature("node", "feat", "/x.npy")]), ["/x.npy", "relative"]),
        (bolt(feature_data=[feature("edge", "feat", "x.npy")]), ["x.npy", "6", "5"]),
        (
            bolt(feature_data=[feature("node", "a", "x.npy"), feature("node", "a", "years.npy")]),
            ['two features are called "a"'],
        ),
        (
            bolt(graph=TYPED_GRAPH, feature_data=[feature("node", "feat", "x.npy")]),
            ["no type", '["paper", "author"]'],
        ),
        (bolt(graph=TYPED_GRAPH, tasks=[node_task(type="book")]), ['"book"']),
        (bolt(graph=TYPED_GRAPH | {"edges": [entry("cites.csv")]}), ["give a `type`"]),
        (bolt(graph=TYPED_GRAPH | {"edges": [entry("cites.csv", type="cites")]}), ["three parts"]),
        (bolt(graph=TYPED_GRAPH | {"edges": TYPED_GRAPH["edges"] * 2}), ["listed twice"]),
        (bolt(tasks=[node_task()]) | {"set/val-seeds.npy": [3]}, ['"3" is repeated']),
        (bolt(tasks=[node_task()]) | {"set/val-labels.npy": [1, 1]}, ["val-labels.npy"]),
        (
            bolt(tasks=[node_task()]) | {"set/train-labels.npy": [1], "set/val-labels.npy": [1, 1]},
            ["train-labels.npy"],
        ),
    ],
)
def test_a_bad_graphbolt_folder_is_refused(run, tmp_path, files, causes):
    error = run(files, status=1).rpartition("error: ")[2].replace(str(tmp_path), "")
    assert [cause for cause in causes if cause not in error] == [], error
