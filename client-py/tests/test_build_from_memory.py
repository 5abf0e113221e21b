"""`hopfeed.build`."""

import os

import hopfeed
import numpy as np
import pytest
import torch
from support import cli, needs_pyg

RING = np.array([[0, 1, 2], [1, 2, 0]])


def test_columns_keep_their_dtype_and_shape(tmp_path):
    names = "bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    columns = {
        f"{name}_{len(shape)}": (100 * torch.rand(4, *shape) - 20).to(getattr(torch, name))
        for name in names
        for shape in [(), (1,), (2, 3), (2, 0, 1)]
    }
    unsigned = {f"u{bits}": np.full(4, 2**bits - 1, f"uint{bits}") for bits in (16, 32, 64)}
    hopfeed.build({"edge_index": RING, "num_nodes": 4} | columns | unsigned, tmp_path / "g", 2)
    with hopfeed.serve(tmp_path / "g") as data:
        [batch] = hopfeed.NeighborLoader(data, [-1, -1], [2])
        for name, column in columns.items():
            assert batch[name].dtype == data[name].dtype == column.dtype
            assert torch.equal(batch[name], column[batch.n_id])
            assert torch.equal(data[name][:], column)
        [batch] = hopfeed.NeighborLoader(data, [], [2], format="numpy")
        assert np.array_equal(batch.bfloat16_2[0], columns["bfloat16_2"][2].float())
        assert all(batch[name][0] == column[2] for name, column in unsigned.items())


@needs_pyg
def test_on_a_ring_each_column_follows_its_owner(tmp_path):
    from torch_geometric.data import Data

    values = torch.tensor([10, 20, 30])
    ring = Data(edge_index=torch.from_numpy(RING), colour=values, edge_cost=-values, num_nodes=3)
    ring.n_id, ring.title = torch.arange(3), "ring"
    with pytest.warns(UserWarning, match="'title'"):
        hopfeed.build(ring, tmp_path / "g")
    with hopfeed.serve(tmp_path / "g") as data:
        data.size_of, data.edge_size = values + 1, values + 2
        [batch] = hopfeed.NeighborLoader(data, [-1], [0])
    assert (batch.colour.tolist(), batch.edge_cost.tolist()) == ([10, 30], [-30])
    assert (batch.size_of.tolist(), batch.edge_size.tolist()) == ([11, 31], [32])


def test_build_refuses_what_it_cannot_keep(tmp_path):
    path = tmp_path / "g"
    hopfeed.build({"edge_index": RING}, path)
    with pytest.raises(hopfeed.BuildError, match="overwrite=True"):
        hopfeed.build({"edge_index": RING}, path)
    with pytest.raises(hopfeed.BuildError, match='"2" is not a row number'):
        hopfeed.build({"edge_index": RING, "x": np.zeros(2)}, path, overwrite=True)
    with pytest.raises(hopfeed.ArgumentError, match="sparse"):
        hopfeed.build({"edge_index": RING, "x": torch.eye(3).to_sparse()}, path)
    with pytest.raises(hopfeed.ArgumentError, match=r"\[2, E\]"):
        hopfeed.build({"edge_index": RING.T}, path)
    assert os.listdir(tmp_path) == ["g"]
    assert cli("verify", path).returncode == 0


def test_a_graph_without_nodes_builds_and_serves(tmp_path):
    hopfeed.build({"edge_index": np.zeros((2, 0), int), "x": np.zeros((0, 3))}, tmp_path / "g", 2)
    with hopfeed.serve(tmp_path / "g") as data:
        assert (data.x[:].shape, list(hopfeed.NeighborLoader(data, [2]))) == ((0, 3), [])
