"""`hopfeed.build(quantize=...)`."""

import json

import hopfeed
import numpy as np
import pytest
import torch
from support import cli, needs_pyg

RING = np.array([[0, 1, 2], [1, 2, 0]])


def features(rows=64):
    return np.random.default_rng(0).normal(size=(rows, 8)).astype(np.float32)


def columns_of(store):
    """The manifest's entries, by their full names."""
    assert cli("verify", store).returncode == 0
    manifest = json.loads((store / "manifest.json").read_text())
    types = {each["name"]: each for each in manifest["node_types"]} | {
        "{source}/{relation}/{target}".format(**each): each for each in manifest["edge_types"]
    }
    return {f"{name}/{each['name']}": each for name in types for each in types[name]["columns"]}


def copies_of(store):
    columns = columns_of(store).items()
    return {name: [copy["dtype"] for copy in each.get("quantized", ())] for name, each in columns}


def test_dtypes_are_names_or_those_of_torch_and_numpy(tmp_path):
    x = features()
    graph = {"edge_index": RING, "x": x, "a=b": x, "z": x, "edge_attr": features(3)}
    quantize = {
        "x": [torch.int8, np.float16, "int4"],
        "a=b": torch.bfloat16,
        "z": None,
        "edge_attr": "int4:only",
    }
    hopfeed.build(graph, tmp_path / "g", quantize=quantize)
    assert copies_of(tmp_path / "g") == {
        "node/x": ["float16", "int8", "int4"],
        "node/a=b": ["bfloat16"],
        "node/z": [],
        "node/to/node/edge_attr": ["int4"],
    }
    columns = columns_of(tmp_path / "g")
    assert columns["node/to/node/edge_attr"]["parts"] == []
    [part] = columns["node/x"]["quantized"][1]["parts"]
    records = np.fromfile(tmp_path / "g" / part["path"], [("codes", "i1", 8), ("scale", "<f4", 1)])
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127)
    assert np.array_equal(records["scale"].ravel(), scales.ravel())
    assert np.array_equal(records["codes"], np.rint(x / scales))


@needs_pyg
def test_a_key_is_the_column_of_every_type_or_of_one(tmp_path):
    from torch_geometric.data import HeteroData

    graph = HeteroData()
    graph["paper"].x = graph["author"].x = torch.from_numpy(features())
    graph["author", "writes", "paper"].edge_index = torch.from_numpy(RING)
    hopfeed.build(graph, tmp_path / "g", quantize={"x": "int8", "paper/x": "int4"})
    assert copies_of(tmp_path / "g") == {"paper/x": ["int8", "int4"], "author/x": ["int8"]}


def test_a_spec_file_takes_it_too_and_erased_features_are_a_warning(tmp_path):
    np.save(tmp_path / "x.npy", features() * np.float32([1e4] + [1] * 7))
    (tmp_path / "graph.toml").write_text("nodes.n = { count = 64, columns.x = 'x.npy' }")
    with pytest.warns(UserWarning, match='int8 erases 7 of the 8 features of "n/x"'):
        hopfeed.build(tmp_path / "graph.toml", tmp_path / "g", quantize={"x": "int8"})
    assert copies_of(tmp_path / "g") == {"n/x": ["int8"]}


@pytest.mark.parametrize(
    ("quantize", "error", "cause"),
    [
        ("int8", hopfeed.ArgumentError, "quantize is a dict"),
        ({("node", "x"): "int8"}, hopfeed.ArgumentError, "TYPE/NAME"),
        ({"x": torch.float32}, hopfeed.ArgumentError, r"quantize\['x'\] is one of"),
        ({"feat": "int8"}, hopfeed.BuildError, '^quantize names "feat".*"node/x"'),
        ({"x": "int8"}, hopfeed.BuildError, '"node/x" cannot .* node 5, .* NaN as its feature 3'),
    ],
)
def test_what_cannot_be_quantized_leaves_no_store(tmp_path, quantize, error, cause):
    x = features()
    x[5, 3] = np.nan
    with pytest.raises(error, match=cause):
        hopfeed.build({"edge_index": RING, "x": x}, tmp_path / "g", quantize=quantize)
    assert list(tmp_path.iterdir()) == []
