"""`Node2Vec` and `MetaPath2Vec`: their batches, their loader, and PyG's models beside them."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from fault_support import connect
from hopfeed import ArgumentError, LimitError, NotFoundError
from hopfeed._batches.windows import Windows
from hopfeed.nn import MetaPath2Vec, Node2Vec
from sampling_support import assert_frequencies, assert_refused
from support import Server, needs_pyg, needs_pyg_lib, with_engine
from walk_support import (
    APVPA,
    CITES,
    DIRECTED,
    GRAPHS,
    IN,
    PRINTS,
    WRITES,
    WRITTEN,
    as_lists,
    library_edges,
    misfits,
    out_edges,
    types_along,
    walks_of,
    windows_of,
    within_types,
)

SIZES = {"walk_length": 6, "context_size": 3, "walks_per_node": 2, "num_negative_samples": 3}


@pytest.fixture(params=["Node2Vec", "MetaPath2Vec"])
def make(request, graph_of):
    """Makes either model, with 12 or 6 nodes to start from."""
    if request.param == "Node2Vec":
        return lambda **given: Node2Vec(graph_of("directed"), 4, **SIZES | given)
    return lambda **given: MetaPath2Vec(graph_of("library"), 4, APVPA, **SIZES | given)


def seeds_of(model, batch):
    walks = walks_of(batch[0], model.walk_length + 1)
    return walks[: len(walks) // model.walks_per_node, 0].tolist()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_windows_are_cut_alike_on_the_host_and_on_a_device(count, size):
    ended, offsets = 2**32 - 1, [0, 2**32, 10, 0]
    walks = np.array([[1, 2**31, 3, ended - 1], [5, 6, ended, ended], [0, 1, 2, 3]], np.uint32)
    nodes = np.where(walks == ended, -7, walks + np.array(offsets))
    walks, windows = walks[:count], Windows(size, offsets, -7)
    found = np.empty((windows.count(walks), size), np.int64)
    windows.on_host(walks, found)
    moved = windows.on_device(torch.from_numpy(walks.view(np.int32)), torch.tensor(offsets))
    assert found.tolist() == moved.tolist() == windows_of(nodes[:count], size).tolist()


@pytest.mark.parametrize("weights", [None, "w"])
def test_node2vec_yields_the_windows_of_walks_and_of_uniform_nodes(graph_of, weights):
    edge_index = graph_of("directed").edge_index
    model = Node2Vec(edge_index, 4, 6, 3, 2000, 4, 0.25, 2, weight_attr=weights)
    [(positive, negative)] = model.loader(batch_size=12, seed=0)
    assert positive.dtype == negative.dtype == torch.int64
    assert positive.is_contiguous()
    walks, others = walks_of(positive, 6), walks_of(negative, 6)
    assert walks[:, 0].tolist() == [*range(12)] * 2000
    assert others[:, 0].tolist() == [*range(12)] * 4000
    edges = out_edges(DIRECTED["edge_index"], DIRECTED.get(weights))
    assert misfits(walks, [edges], 4, 0.25) == []
    for place in range(5):
        assert_frequencies(others[:, place] * 12 + others[:, place + 1], [1] * 144)


@pytest.mark.parametrize("weights", [None, "w"])
def test_metapath2vec_numbers_the_types_one_after_another(graph_of, weights):
    edges = graph_of("library").edge_index_dict
    model = MetaPath2Vec(edges, 4, APVPA, 7, 3, 2000, 2, weight_attr=weights)
    assert model.start == {"author": 0, "paper": 6, "venue": 14}
    assert (model.end, model.dummy_idx) == ({"author": 6, "paper": 14, "venue": 17}, 17)
    [batch] = model.loader(batch_size=6, seed=0)
    walks, others = (within_types(model, walks_of(each, 8)) for each in batch)
    assert walks[:, 0].tolist() == [*range(6)] * 2000
    assert others[:, 0].tolist() == [*range(6)] * 4000
    assert misfits(walks, [library_edges(key, weights) for key in APVPA], stay=False) == []
    for nodes, name in zip(others.T, types_along(APVPA, 7), strict=True):
        assert_frequencies(nodes, [1] * model.num_nodes_dict[name])


@pytest.mark.parametrize("steps", [1, 2])
def test_a_metapath_need_not_lead_back_if_it_does_not_repeat(graph_of, steps):
    model = MetaPath2Vec(graph_of("library"), 4, [PRINTS, WRITTEN], steps, 2, 500)
    [(positive, _)] = model.loader(batch_size=3, seed=0)
    walks = within_types(model, walks_of(positive, steps + 1))
    assert misfits(walks, [library_edges(PRINTS), library_edges(WRITTEN)], stay=False) == []


def test_no_edge_is_fetched(walk_server):
    with walk_server.view(graph="directed", format="torch", fetch_limit=1) as data:
        assert len(list(Node2Vec(data.edge_index, 4, 6, 3).loader(batch_size=5))) == 3
        with pytest.raises(LimitError):
            data.edge_index[:]
    with walk_server.view(graph="library", format="numpy", fetch_limit=1) as data:
        model = MetaPath2Vec(data.edge_index_dict, 4, APVPA, 6, 3)
        assert model.loss(*next(iter(model.loader()))).requires_grad


def test_sampling_by_hand_follows_torchs_generator(make):
    model, nodes = make(), torch.tensor([3, 1, 3])

    def drawn():
        return as_lists(
            [[model.pos_sample(nodes), model.neg_sample(nodes)], model.sample([3, 1, 3])]
        )

    torch.manual_seed(0)
    first, second = drawn(), drawn()
    torch.manual_seed(0)
    assert drawn() == first != second
    for positive, negative in first:
        assert walks_of(positive, model.walk_length + 1)[:, 0].tolist() == [3, 1, 3] * 2
        assert walks_of(negative, model.walk_length + 1)[:, 0].tolist() == [3, 1, 3] * 6
    assert [each.shape for each in model.sample([])] == [(0, 3), (0, 3)]
    assert make(num_negative_samples=0).sample(nodes)[1].shape == (0, 3)


def test_a_subclass_with_its_own_negatives_is_not_bypassed(graph_of):
    class Own(Node2Vec):
        def neg_sample(self, batch):
            return batch.repeat(3, 1).T

    model = Own(graph_of("ring"), 4, 3, 3)
    assert_refused(model.loader, ArgumentError, "its own neg_sample.*collate_fn=model.sample")
    loader = torch.utils.data.DataLoader(range(2), batch_size=2, collate_fn=model.sample)
    assert as_lists(loader) == [[[[0, 1, 2], [1, 2, 3]], [[0, 0, 0], [1, 1, 1]]]]


def test_an_epoch_starts_at_each_node_once(make):
    model = make()
    loader = model.loader(batch_size=5, shuffle=True, seed=0, num_workers=4)
    count, first, second = len(loader.dataset), list(loader), list(loader)
    assert len(first) == len(loader) == -(-count // 5)
    for batches in (first, second):
        assert sorted(n for each in batches for n in seeds_of(model, each)) == [*range(count)]
    assert as_lists(first) != as_lists(second)
    assert (loader.stats.batches, loader.stats.bytes > 0) == (2 * len(loader), True)
    assert repr(loader) == f"WalkLoader(walk_length=6, context_size=3, batches={len(loader)})"
    unneeded = {"transfer_dtype": "int8", "cache": "auto", "prefetch": 0}
    assert as_lists(model.loader(batch_size=5, shuffle=True, seed=0, **unneeded)) == as_lists(first)


def test_torchs_arguments_choose_the_nodes(make):
    model = make()

    def seeds(**options):
        return [seeds_of(model, each) for each in model.loader(**options)]

    assert seeds(batch_size=2, input_nodes=[4, 0, 2], drop_last=True) == [[4, 0]]
    assert seeds(batch_size=2, sampler=[5, 3, 1]) == [[5, 3], [1]]
    assert seeds(batch_sampler=[[1], [0, 2]]) == [[1], [0, 2]]
    assert list(model.loader(input_nodes=[0], transform=len)) == [2]


def test_ranks_share_the_batches_of_one_process(make):
    def batches(**ranks):
        return as_lists(make().loader(batch_size=3, shuffle=True, seed=0, **ranks))

    whole = batches()
    assert [batches(rank=rank, world_size=2) for rank in range(2)] == [whole[::2], whole[1::2]]
    idle = make().loader(input_nodes=[0], rank=1, world_size=2, pad=False)
    assert as_lists(idle) == [[[], []]]


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_state_resumes_an_epoch(make, weights):
    def loader(**given):
        return make(**{"weight_attr": weights} | given).loader(batch_size=2, shuffle=True)

    first, second = loader(), loader()
    epoch = iter(first)
    next(epoch)
    state = pickle.loads(pickle.dumps(first.state_dict()))
    second.load_state_dict(state)
    assert as_lists(second) == as_lists(epoch)
    others = {"walk_length": 5, "context_size": 2, "walks_per_node": 1, "weight_attr": "stars"}
    for name, value in (others | {"num_negative_samples": 1, "edge_mask": "keep"}).items():
        with pytest.raises(ArgumentError, match=f"{name}|edge_rules"):
            loader(**{name: value}).load_state_dict(state)


def test_a_state_names_its_version_for_connect(walk_server):
    def loader(**options):
        data = walk_server.view(graph="directed", **options)
        return Node2Vec(data, 4, 6, 3, p=2, weight_attr="w").loader(batch_size=5, seed=0)

    state = (first := loader()).state_dict()
    (second := loader(checkpoint=state)).load_state_dict(state)
    assert as_lists(second) == as_lists(first)


def test_each_epoch_reads_the_assigned_weights_anew(graph_of):
    data = graph_of("library")
    model = MetaPath2Vec(data.edge_index_dict, 4, [WRITES], 1, 2, 2000, weight_attr="w")
    loader = model.loader(batch_size=6, seed=0)
    for name in ("stars", "w"):
        data[WRITES].w = torch.from_numpy(GRAPHS["library"][WRITES][name])
        [(walks, _)] = loader
        edges = [library_edges(WRITES, name)]
        assert misfits(within_types(model, walks.numpy()), edges, stay=False) == []


def test_models_and_loaders_can_be_copied(make):
    model = make(weight_attr="w")
    loader = model.loader(batch_size=4, seed=0)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    loaders = [each.loader(batch_size=4, seed=0) for each in others]
    loaders.append(pickle.loads(pickle.dumps(loader)))
    assert [as_lists(each) for each in loaders] == [as_lists(loader)] * 3


def test_a_killed_replica_costs_no_batch(start, walk_stores):
    def loader(*servers):
        data = connect(*servers)
        model = Node2Vec(data, 4, 6, 3, p=2, weight_attr=DIRECTED["w"])
        return model.loader(seed=0, prefetch=1)

    pair = [start(walk_stores["directed"]) for _ in range(2)]
    expected, epoch = as_lists(loader(pair[0])), iter(loader(*pair))
    found = [next(epoch)]
    pair[0].kill()
    assert as_lists([*found, *epoch]) == expected


def test_a_batch_past_the_servers_limits_is_refused_when_the_loader_is_made(walk_stores):
    with Server(walk_stores["directed"], "--memory=16MiB") as server:
        model = Node2Vec(server.connect(), 4, 100, 3, 10_000)
        cause = "batch_size=12, walks_per_node=10000, walk_length=100 and num_negative_samples=1"
        assert_refused(lambda: model.loader(batch_size=12), LimitError, cause)


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        ({"metapath": [WRITES, PRINTS]}, ArgumentError, "metapath does not connect"),
        ({"metapath": [WRITES, IN]}, ArgumentError, "metapath has to repeat for walk_length=6"),
        ({"metapath": [WRITES, ("paper", "by", "author")]}, NotFoundError, "in metapath, there"),
        ({"metapath": WRITES}, NotFoundError, "in metapath, there is no edge type 'author'"),
        ({"metapath": []}, ArgumentError, "metapath is a list"),
        ({"context_size": 8}, ArgumentError, "context_size is 8, and a walk has only 7"),
        ({"walks_per_node": 0}, ArgumentError, "walks_per_node is a whole number"),
        ({"num_nodes_dict": {"paper": 7}}, ArgumentError, r"num_nodes_dict\['paper'\] is 7"),
        ({"weight_attr": "x"}, NotFoundError, "weight_attr names 'x'"),
        ({"weight_attr": {CITES: "w"}}, ArgumentError, "weight_attr gives no type"),
    ],
)
def test_a_bad_metapath_model_is_refused_when_it_is_made(graph_of, given, error, cause):
    given = SIZES | {"metapath": APVPA} | given
    assert_refused(lambda: MetaPath2Vec(graph_of("library"), 4, **given), error, cause)


def test_only_a_views_own_edges_are_taken(graph_of):
    data, library = graph_of("directed"), graph_of("library")
    for edges, cause in [
        (data.edge_index[:], "edge_index has edges that are in this process"),
        (data.edge_index[:, :5], "in this process"),
        (data.edge_index.flip(0), "in this process"),
        (data.edge_index.to("cpu"), r"without \.to\(device\)"),
        (library, "edge_index has the edge types"),
        (library[WRITES].edge_index, "leads from 'author' to 'paper'"),
    ]:
        assert_refused(lambda edges=edges: Node2Vec(edges, 4, 6, 3), ArgumentError, cause)
    assert_refused(lambda: Node2Vec(data, 4, 6, 7), ArgumentError, "context_size is 7")
    assert_refused(lambda: Node2Vec(data, 4, 6, 3, num_nodes=11), ArgumentError, "num_nodes is 11")
    assert_refused(lambda: Node2Vec(data, 4, 6, 3, q=-1), ArgumentError, "q is a number")
    edges = library.edge_index_dict
    for given, error, cause in [
        (edges | {IN: edges[IN][:]}, ArgumentError, "edge_index_dict has edges that are in this"),
        (edges | {IN: edges[WRITES]}, ArgumentError, "under"),
        (edges | {IN: graph_of("library")[IN].edge_index}, ArgumentError, "several views"),
        ({WRITES: edges[WRITES]}, NotFoundError, "in metapath"),
    ]:
        assert_refused(lambda given=given: MetaPath2Vec(given, 4, APVPA, 6, 3), error, cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight_attr": "w"}, "no weight_attr; pass it to the model"),
        ({"time_attr": "at"}, "no time_attr"),
        ({"fixed_shapes": True}, "no fixed_shapes"),
        ({"shuffle": "cluster"}, "shuffle='cluster'"),
        ({"shuffle": "true"}, "no shuffle='true'; pass True or False"),
        ({"collate_fn": list}, "collate_fn"),
        ({"transfer_dtype": "int3"}, "transfer_dtype is one of"),
        ({"batchsize": 2}, "no argument 'batchsize'"),
    ],
)
def test_options_that_walks_lack_are_refused(graph_of, options, cause):
    model = Node2Vec(graph_of("directed"), 4, 6, 3)
    assert_refused(lambda: model.loader(**options), ArgumentError, cause)


@needs_pyg
@pytest.mark.parametrize("ours", [Node2Vec, MetaPath2Vec])
def test_the_arguments_are_pygs(ours):
    import torch_geometric.nn

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.default) for each in parameters if each.kind < each.VAR_POSITIONAL]

    theirs = getattr(torch_geometric.nn, ours.__name__)
    for name in ("__init__", "forward", "loader", "loss", "test", "reset_parameters"):
        assert positional(getattr(ours, name)) == positional(getattr(theirs, name))


def check_same_model(ours, theirs, names):
    """Both were made after the same seed."""
    assert torch.equal(ours.embedding.weight, theirs.embedding.weight)
    assert repr(ours) == repr(theirs)
    for name in ["embedding_dim", *SIZES, *names]:
        assert getattr(ours, name) == getattr(theirs, name)
    theirs.reset_parameters()
    ours.load_state_dict(theirs.state_dict())
    batch = next(iter(ours.loader(batch_size=4)))
    losses = [each.loss(*batch) for each in (ours, theirs)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    assert ours.embedding.weight.grad.is_sparse
    torch.testing.assert_close(*(each.embedding.weight.grad.to_dense() for each in (ours, theirs)))
    z, y = ours.embedding.weight[:8], torch.arange(8) % 2
    assert ours.test(z, y, z, y, max_iter=50) == theirs.test(z, y, z, y, max_iter=50)


def seeded(kind, *arguments, **named):
    torch.manual_seed(0)
    return kind(*arguments, **named)


@needs_pyg_lib
def test_node2vec_is_pygs_where_no_step_is_left_to_chance(graph_of):
    import torch_geometric.nn

    data = graph_of("ring")
    ours = seeded(Node2Vec, data.edge_index, 4, **SIZES, sparse=True)
    theirs = seeded(torch_geometric.nn.Node2Vec, data.edge_index[:], 4, **SIZES, sparse=True)
    check_same_model(ours, theirs, ["p", "q", "num_nodes", "EPS"])
    assert torch.equal(ours(), theirs())
    assert torch.equal(ours(torch.tensor([3, 1])), theirs(torch.tensor([3, 1])))
    for own, other in zip(ours.loader(batch_size=3), theirs.loader(batch_size=3), strict=True):
        assert torch.equal(own[0], other[0])
        assert np.array_equal(walks_of(own[1], 6)[:, 0], walks_of(other[1], 6)[:, 0])


@needs_pyg
def test_metapath2vec_is_pygs_and_has_its_chances(graph_of):
    import torch_geometric.nn

    data, metapath = graph_of("library"), [IN, PRINTS, WRITTEN, WRITES]
    given = SIZES | {"walks_per_node": 1000, "num_nodes_dict": data.num_nodes_dict, "sparse": True}
    edges = {key: each[:] for key, each in data.edge_index_dict.items()}
    ours = seeded(MetaPath2Vec, data.edge_index_dict, 4, metapath, **given)
    theirs = seeded(torch_geometric.nn.MetaPath2Vec, edges, 4, metapath, **given)
    check_same_model(ours, theirs, ["start", "end", "dummy_idx", "metapath", "num_nodes_dict"])
    assert torch.equal(ours.offset, theirs.offset)
    assert torch.equal(ours("venue"), theirs("venue"))
    assert torch.equal(ours("paper", torch.tensor([3, 1])), theirs("paper", torch.tensor([3, 1])))
    found = []
    for model in (ours, theirs):
        [batch] = model.loader(batch_size=8)
        walks, others = (within_types(model, walks_of(each, 7)) for each in batch)
        assert misfits(walks, [library_edges(key) for key in metapath], stay=False) == []
        found.append([walks[:, 0].tolist(), others[:, 0].tolist(), others.max(0).tolist()])
    assert found[0] == found[1]


def accuracy(kind, data, edge_index, seed):
    """As in PyG's example, with a smaller model and few epochs."""
    torch.manual_seed(seed)
    model = kind(edge_index, 16, walk_length=10, context_size=5, walks_per_node=4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = model.loader(batch_size=256, shuffle=True)
    for _ in range(8):
        for pos_rw, neg_rw in loader:
            optimizer.zero_grad()
            model.loss(pos_rw, neg_rw).backward()
            optimizer.step()
    z, train, test = model(), data.train_mask, data.test_mask
    return model.test(z[train], data.y[train], z[test], data.y[test], max_iter=150)


@needs_pyg_lib
def test_accuracy_on_cora_equals_that_of_pygs_node2vec(cora):
    import torch_geometric.nn

    with with_engine(cora) as data:
        ours, theirs = (
            [accuracy(kind, data, edge_index, seed) for seed in range(4)]
            for kind, edge_index in (
                (Node2Vec, data.edge_index),
                (torch_geometric.nn.Node2Vec, data.edge_index[:]),
            )
        )
    print(ours, theirs)
    assert np.mean(ours) > 0.5
    assert np.mean(ours) == pytest.approx(np.mean(theirs), abs=0.04)
