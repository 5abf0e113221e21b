"""The table in docs/compatibility.md, against the installed peers and against the loaders."""

import importlib
import inspect
import re

import hopfeed
import pytest
from block_support import needs_dgl
from support import ROOT, needs_pyg

ROWS = re.findall(
    r"^\| (`.*?) \| ([A-Z ]+) \| (\w+) \|", (ROOT / "docs/compatibility.md").read_text(), re.M
)
STATUS = {
    (key, name): status
    for names, keys, status in ROWS
    for name in re.findall(r"`(\w+)`", names)
    for key in keys.split()
}
PEERS = [
    pytest.param("N", "torch_geometric.loader.NeighborLoader", "NeighborLoader", marks=needs_pyg),
    pytest.param(
        "L", "torch_geometric.loader.LinkNeighborLoader", "LinkNeighborLoader", marks=needs_pyg
    ),
    ("T", "torch.utils.data.DataLoader", "NeighborLoader"),
    pytest.param("S", "dgl.dataloading.NeighborSampler", "BlockLoader", marks=needs_dgl),
    pytest.param("B", "dgl.dataloading.LaborSampler", "BlockLoader", marks=needs_dgl),
    pytest.param("D", "dgl.dataloading.DataLoader", "BlockLoader", marks=needs_dgl),
    pytest.param(
        "E", "dgl.dataloading.as_edge_prediction_sampler", "LinkBlockLoader", marks=needs_dgl
    ),
]


@pytest.mark.parametrize(("key", "peer", "own"), PEERS)
def test_the_table_has_each_argument_and_is_true(data, key, peer, own):
    module, _, name = peer.rpartition(".")
    theirs = getattr(importlib.import_module(module), name)
    signature = inspect.signature(theirs.__init__ if inspect.isclass(theirs) else theirs)
    parameters = {n: p for n, p in signature.parameters.items() if n not in ("self", "kwargs")}
    assert [name for name in parameters if (key, name) not in STATUS] == []

    def loader(**options):
        return getattr(hopfeed, own)(data, [1], **options)

    loader(**{name: p.default for name, p in parameters.items() if p.default is not p.empty})
    for name in (name for each, name in STATUS if each == key):
        if STATUS[key, name] == "accepted":
            loader(**{name: 2})
        elif STATUS[key, name] == "refused":
            with pytest.raises(hopfeed.ArgumentError, match=f"^{name}"):
                loader(**{name: 2})
