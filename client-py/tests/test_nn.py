"""`hopfeed.nn` beside PyG's layers, on aggregates that are computed here."""

import copy
import pickle

import hopfeed
import pytest
import torch
from sampling_support import assert_refused
from torch.testing import assert_close

pyg = pytest.importorskip("torch_geometric.nn", reason="PyG is not installed")
nn = pytest.importorskip("hopfeed.nn")

# Rows 3 and 4 have no in-edges, and 0 <- 1 is there twice.
EDGES = torch.tensor([[1, 1, 2, 4, 2, 3], [0, 0, 0, 1, 2, 2]])
X = torch.arange(20.0).view(5, 4).sin()
OTHERS = torch.arange(15.0).view(5, 3).cos()


def reduced(x, how="mean"):
    counts = torch.tensor([[3], [1], [2], [1], [1]]) if how == "mean" else 1
    return torch.zeros_like(x).index_add(0, EDGES[1], x[EDGES[0]]) / counts


def refused(make, cause):
    assert_refused(make, hopfeed.ArgumentError, cause)


@pytest.mark.parametrize(
    ("channels", "x", "options"),
    [
        (4, X, {}),
        (4, X, {"aggr": "sum"}),
        (4, X, {"aggr": "add", "bias": False}),
        (4, X, {"aggr": pyg.MeanAggregation(), "normalize": True}),
        (4, X, {"root_weight": False}),
        (4, (X, None), {}),
        (-1, X, {}),
        ((4, 3), (X, OTHERS), {}),
        ((-1, -1), (X, OTHERS), {}),
    ],
)
def test_the_layer_is_pygs_on_edges_and_on_aggregates(channels, x, options):
    x_agg = reduced(X, "sum" if options.get("aggr") in ("sum", "add") else "mean")
    theirs = pyg.SAGEConv(channels, 2, **options)
    shared = nn.first_layer(theirs)
    out = shared(x, x_agg=x_agg)
    expected = theirs(x, EDGES, size=(5, 5))
    assert_close(out, expected)
    assert list(map(id, shared.parameters())) == list(map(id, theirs.parameters()))

    ours, back = nn.SAGEConv(channels, 2, **options), pyg.SAGEConv(channels, 2, **options)
    ours.load_state_dict(theirs.state_dict())
    back.load_state_dict(ours.state_dict())
    assert_close(ours(x, EDGES[:, :1], x_agg=x_agg), expected)
    for layer in (ours, shared, back):
        assert torch.equal(layer(x, EDGES, size=(5, 5)), expected)


def test_a_seed_gives_pygs_weights_and_leaves_the_generator_as_pyg_does():
    results = []
    for library in (pyg, nn):
        torch.manual_seed(0)
        model = library.GraphSAGE(4, 8, 2, 3, norm="layer_norm", jk="cat")
        results.append([model.state_dict(), library.SAGEConv(4, 2).state_dict(), torch.rand(1)])
    assert_close(*results, rtol=0, atol=0)


def test_the_aggregate_takes_the_layers_dtype():
    layer = nn.SAGEConv(4, 2).double()
    assert_close(layer(X.double(), x_agg=reduced(X)), layer(X.double(), EDGES), atol=1e-6, rtol=0)


def test_a_model_can_be_copied_pickled_and_compiled():
    model, x_agg = nn.GraphSAGE(4, 8, 2).eval(), reduced(X)
    x_agg.hopfeed_aggregate = "mean"
    expected = model(X, EDGES)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        assert_close(each(X, EDGES, x_agg=x_agg), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"project": True}, "project=True"),
        ({"aggr": "max"}, "aggr='max'"),
        ({"aggr": "lstm"}, "aggr='lstm'"),
        ({"aggr": ["mean", "sum"]}, "'mean' or 'sum'"),
        ({"flow": "target_to_source"}, "flow"),
    ],
)
def test_what_the_server_cannot_do_is_refused(options, cause):
    refused(lambda: nn.SAGEConv(4, 2, **options), cause)
    refused(lambda: nn.GraphSAGE(4, 8, 2, **options), cause)
    refused(lambda: nn.first_layer(pyg.SAGEConv(4, 2, **options)), cause)


def test_only_sageconv_is_converted():
    class Squares(pyg.SAGEConv):
        def message(self, x_j):
            return x_j**2

    refused(lambda: nn.first_layer(Squares(4, 2)), "Squares")
    mixed = pyg.HeteroConv({("a", "to", "a"): pyg.GATConv(4, 2)})
    refused(lambda: nn.first_layer(mixed), "GATConv")


def test_inputs_that_do_not_fit_are_refused():
    layer = nn.SAGEConv(4, 2)
    refused(lambda: layer(X), "edge_index or x_agg")
    # One row would be broadcast.
    refused(lambda: layer((X, X[:1]), x_agg=reduced(X)), "5 rows, but x has 1")


def test_learnt_rows_need_an_aggregate_that_is_learnt_too():
    layer, mapped = nn.SAGEConv(4, 2), torch.nn.Linear(4, 4, bias=False)
    refused(lambda: layer(mapped(X), x_agg=reduced(X)), "x is learnt")
    assert_close(layer(mapped(X), x_agg=mapped(reduced(X))), layer(mapped(X), EDGES))
    assert_close(layer((None, mapped(X)), x_agg=reduced(X)), layer((X, mapped(X)), EDGES))
