"""RelBench's model on its own graph and PyG's loader, which needs pyg_lib, and on a store."""

import hopfeed
import pytest
import torch
from relational_support import (
    CUT,
    DAY,
    assert_same_frame,
    database,
    embed_text,
    shop,
    stype_dict,
    their_graph,
)
from relbench.modeling.graph import AttachTargetTransform
from relbench.modeling.nn import HeteroEncoder, HeteroGraphSAGE, HeteroTemporalEncoder
from sklearn.metrics import roc_auc_score
from support import needs_pyg_lib, with_engine
from torch_geometric.loader import NeighborLoader

CUSTOMERS, TRAINING = 500, 300
# RelBench has no encoder for the first, and the second has an infinity.
REMOVED = [("product", "sizes"), ("product", "weight")]


class Model(torch.nn.Module):
    """RelBench's three parts, which ask of a graph and a batch what its examples ask."""

    def __init__(self, data, col_stats, width=16):
        super().__init__()
        names = {each: data[each].tf.col_names_dict for each in data.node_types}
        sizes = {"channels": width, "num_layers": 1}
        self.rows = HeteroEncoder(width, names, col_stats, torch_frame_model_kwargs=sizes)
        self.ages = HeteroTemporalEncoder([t for t in data.node_types if "time" in data[t]], width)
        self.hops = HeteroGraphSAGE(data.node_types, data.edge_types, width, "mean", 2)
        self.head = torch.nn.Linear(width, 1)

    def forward(self, batch):
        times, rows = batch["customer"].seed_time, self.rows(batch.tf_dict)
        ages = self.ages(times, batch.time_dict, batch.batch_dict)
        rows = {key: each + ages.get(key, 0) for key, each in rows.items()}
        counts = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        rows = self.hops(rows, batch.edge_index_dict, *counts)
        return self.head(rows["customer"][: len(times)]).view(-1)


@pytest.fixture(scope="module")
def tables():
    return shop(CUSTOMERS, txns=4000)


@pytest.fixture(scope="module")
def own(tables, tmp_path_factory):
    path, db = tmp_path_factory.mktemp("relbench") / "shop", database(tables[0])
    hopfeed.build(db, path, 2, col_to_stype_dict=stype_dict(), text_embedder=embed_text)
    with with_engine(path) as data:
        yield hopfeed.NeighborLoader, data.remove_columns(REMOVED), data.col_stats


@pytest.fixture(scope="module")
def theirs(tables):
    return NeighborLoader, *their_graph(database(tables[0]), remove_columns=REMOVED)


def loader_of(side, labels, nodes, fanouts, **options):
    kind, data, _ = side
    return kind(
        data,
        num_neighbors=fanouts,
        time_attr="time",
        input_nodes=("customer", nodes),
        input_time=int(CUT.timestamp()) + nodes % 100 * int(DAY.total_seconds()),
        transform=AttachTargetTransform("customer", torch.from_numpy(labels)[nodes].float()),
        **options,
    )


def in_order(batch):
    """By type, an order of its nodes or edges that does not depend on the loader."""
    names = {key: each.batch * 10**6 + each.n_id for key, each in batch.node_items()}
    edges = {
        key: sorted(
            zip(names[key[0]][ends[0]].tolist(), names[key[2]][ends[1]].tolist(), strict=True)
        )
        for key, ends in batch.edge_index_dict.items()
    }
    return {key: each.argsort() for key, each in names.items()}, edges


@needs_pyg_lib
@pytest.mark.parametrize("hops", [1, 2])
def test_subgraphs_frames_and_logits_are_equal_at_full_fanout(own, theirs, tables, hops):
    model, twin = Model(*theirs[1:]).eval(), Model(*own[1:]).eval()
    # The statistics are buffers, and each model keeps those that it was made with.
    assert not twin.load_state_dict(dict(model.named_parameters()), strict=False).unexpected_keys
    nodes = torch.tensor([*range(60), 3, 3])
    loaders = (loader_of(s, tables[1], nodes, [-1] * hops, batch_size=32) for s in (own, theirs))
    for batch, expected in zip(*loaders, strict=True):
        (order, edges), (their_order, their_edges) = in_order(batch), in_order(expected)
        assert edges == their_edges
        for key, nodes in expected.node_items():
            for name in {"n_id", "batch", "time"} & set(nodes.keys()):
                assert torch.equal(batch[key][name][order[key]], nodes[name][their_order[key]])
            assert_same_frame(batch[key].tf[order[key]], nodes.tf[their_order[key]])
        assert torch.equal(batch["customer"].y, expected["customer"].y)
        with torch.no_grad():
            torch.testing.assert_close(twin(batch), model(expected), rtol=1e-4, atol=1e-4)


def trained_auc(side, labels, first_weights=None):
    torch.manual_seed(0)
    model, nodes = Model(*side[1:]), torch.arange(CUSTOMERS)
    if first_weights:
        model.load_state_dict(first_weights, strict=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = loader_of(side, labels, nodes[:TRAINING], [8, 2], batch_size=60, shuffle=True)
    for _ in range(8):
        for batch in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy_with_logits
            loss(model(batch), batch["customer"].y).backward()
            optimizer.step()
    [batch] = loader_of(side, labels, nodes[TRAINING:], [-1, -1], batch_size=CUSTOMERS)
    with torch.no_grad():
        return roc_auc_score(batch["customer"].y, model.eval()(batch))


def test_the_model_finds_the_planted_signal(own, tables):
    assert trained_auc(own, tables[1]) > 0.75


@needs_pyg_lib
def test_training_reaches_the_same_auc(own, theirs, tables):
    torch.manual_seed(0)
    weights = dict(Model(*theirs[1:]).named_parameters())
    found, expected = (trained_auc(side, tables[1], weights) for side in (own, theirs))
    assert found == pytest.approx(expected, abs=0.07)
