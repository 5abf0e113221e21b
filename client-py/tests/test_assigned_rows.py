"""Whatever has a row for each node or edge reaches batches by their ids, or is an error."""

from collections import deque
from dataclasses import make_dataclass
from importlib.util import find_spec
from types import SimpleNamespace

import hopfeed
import numpy as np
import pyarrow as pa
import pytest
import torch
from aggregate_support import make_loader
from sampling_support import EDGE, NODE, RATES, once
from support import needs_pyg

needs_frames = pytest.mark.skipif(not find_spec("torch_frame"), reason="needs pytorch-frame")


def tensor_frame(numbers):
    from torch_frame import TensorFrame, multicategorical, numerical
    from torch_frame.data import MultiNestedTensor

    tags = MultiNestedTensor.from_tensor_mat([[torch.arange(each % 3)] for each in numbers])
    columns = {numerical: torch.tensor(numbers)[:, None].float(), multicategorical: tags}
    return TensorFrame(columns, {numerical: ["number"], multicategorical: ["tags"]})


def data_frame(numbers):
    import pandas

    # Labels that are not the positions.
    return pandas.DataFrame({"number": numbers, "name": numbers.astype(str)}, numbers[::-1])


def csr(numbers):
    import scipy.sparse

    return scipy.sparse.csr_matrix(numbers[:, None])


# By kind: how to make it of the rows' numbers, and how to read them from a batch.
KINDS = {
    "list": (lambda numbers: [f"n{each}" for each in numbers], lambda v: [int(e[1:]) for e in v]),
    "range": (lambda numbers: range(len(numbers)), list),
    "deque": (deque, list),
    "text": (lambda numbers: numbers.astype(str), lambda v: v.astype(int)),
    "sparse": (lambda numbers: torch.tensor(numbers).to_sparse(), lambda v: v.to_dense()),
    "arrow": (pa.array, lambda v: v.to_pylist()),
    "table": (lambda numbers: pa.table({"a": numbers}), lambda v: v["a"].to_pylist()),
    "dict": (
        lambda numbers: {"a": {"b": torch.tensor(numbers)}, "unit": "m"},
        lambda v: v["a"]["b"],
    ),
}
if find_spec("scipy"):
    KINDS["csr"] = (csr, lambda v: v.toarray()[:, 0])
if find_spec("torch_frame"):
    KINDS["tf"] = (tensor_frame, lambda v: v.get_col_feat("number")[:, 0])
    KINDS["frame"] = (data_frame, lambda v: v["number"])
    KINDS["series"] = (lambda numbers: data_frame(numbers)["number"], np.asarray)


def parts_of(batch, kind, key, is_plain):
    """The columns of a type in a batch, or in each block, with their ids."""
    if "block" in kind:
        sides = ("srcnodes", "dstnodes") if isinstance(key, str) else ("edges",)
        frames = [getattr(block, side)[key].data for block in batch[-1] for side in sides]
        return [(frame, frame["_ID"]) for frame in frames]
    part = batch if is_plain else batch[key]
    return [(part, part.n_id if isinstance(key, str) else part.e_id)]


@pytest.mark.parametrize("format", ["numpy", "torch", pytest.param("pyg", marks=needs_pyg)])
@pytest.mark.parametrize("kind", ["node", "link", "block", "link_block"])
@pytest.mark.parametrize(
    ("graph", "key"), [("random", NODE), ("random", EDGE), ("market", "user"), ("market", RATES)]
)
def test_rows_follow_the_ids(view, graph, key, kind, format):
    data = view(graph, format)
    count = data[key].num_nodes if isinstance(key, str) else data[key].num_edges
    names = {name: name if isinstance(key, str) else f"edge_{name}" for name in KINDS}
    for name, (make, _) in KINDS.items():
        data[key][names[name]] = make(np.arange(count))
    data[key].whole = np.arange(7)
    for batch in make_loader(data, kind, [2, 2], device="cpu"):
        for part, ids in parts_of(batch, kind, key, graph == "random"):
            for name, (_, read) in KINDS.items():
                assert np.array_equal(read(part[names[name]]), ids), name
            assert "whole" not in part if "block" in kind else len(part["whole"]) == 7


@once
@needs_frames
def test_a_tensor_frame_is_filtered_as_by_pyg(view, tmp_path):
    from torch_geometric.data import Data
    from torch_geometric.loader.utils import filter_data

    data = view("random", "pyg")
    del data.x
    data.tf, data.pair_index = tensor_frame(np.arange(40)), data.edge_index.flip(0)
    graph = Data(edge_index=data.edge_index.clone(), tf=data.tf, pair_index=data.pair_index)
    assert data.num_features == graph.num_features == 2
    for batch in make_loader(data, "node", [2, 2]):
        theirs = filter_data(graph, batch.n_id, *batch.edge_index, batch.e_id)
        assert batch.tf == theirs.tf
        assert torch.equal(batch.pair_index, theirs.pair_index)
    with pytest.raises(hopfeed.ArgumentError, match=r"other \(TensorFrame\) has a row for each"):
        hopfeed.build(
            Data(edge_index=graph.edge_index, other=graph.tf, num_nodes=40), tmp_path / "g"
        )
    with pytest.raises(hopfeed.ArgumentError, match="'tf' needs 40 or 200 rows"):
        data.tf = data.tf[:39]


def test_parts_go_to_the_device(view):
    data = view("random", "torch")
    data.parts, data.ragged = {"a": torch.ones(40)}, [torch.ones(each) for each in range(40)]
    for batch in (
        next(iter(make_loader(data, "node", [2], device="meta"))),
        next(iter(make_loader(data, "node", [2]))).to("meta"),
    ):
        assert batch.parts["a"].is_meta & batch.ragged[0].is_meta


class Slotted:
    __slots__ = ("rows",)

    def __init__(self, rows):
        self.rows = rows


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    "make",
    [
        Slotted,
        lambda rows: [rows, rows],
        lambda rows: {"a": rows, "mean": rows[:3]},
        lambda rows: dict(enumerate(rows)),
        lambda rows: set(range(len(rows))),
        lambda rows: SimpleNamespace(a=rows),
        lambda rows: {"a": rows, "b": SimpleNamespace(a=rows)},
        lambda rows: make_dataclass("Record", ["a"], slots=True)(rows),
        lambda rows: rows.to_sparse_csr(),
    ],
)
def test_rows_that_cannot_be_taken_are_refused(view, make):
    data = view("random")
    with pytest.raises(hopfeed.ArgumentError, match=r"'extra' .* a row for each of 'node'"):
        data.extra = make(torch.ones(40, 2))


def test_a_sparse_adjacency_matrix_is_no_column(view):
    with pytest.raises(hopfeed.ArgumentError, match="adjacency"):
        view("random").adj_t = torch.eye(40).to_sparse()


def test_containers_may_be_filled_after_they_are_assigned(view):
    data = view("random")
    data.parts, data.names, data.numbers = {}, [], {f"n{each}": each for each in range(40)}
    loader = make_loader(data, "node", [2])
    data.parts["a"] = np.arange(40)
    data.names.extend(range(40))
    batch = next(iter(loader))
    assert batch.parts["a"].tolist() == batch.names == batch.n_id.tolist()
    assert batch.numbers is data.numbers
