"""`BlockLoader` on graphs whose answers can be checked by eye."""

import copy
import pickle

import hetero_support as hetero
import hopfeed
import numpy as np
import pytest
import torch
from block_support import FORMATS, ID, check_blocks, contents, edge_list, needs_dgl, same
from hopfeed import ArgumentError, BlockLoader, NotFoundError
from support import Server, needs_pyg

# 3 -> 1 -> 0, 4 -> 1, 5 -> 2 -> 0, and 6 alone.
TREE = {
    "edge_index": np.array([[1, 2, 3, 4, 5], [0, 0, 1, 1, 2]]),
    "x": np.arange(14, dtype=np.float32).reshape(7, 2),
    "y": np.arange(7) * 10,
    "train_mask": np.arange(7) < 3,
    "edge_attr": np.arange(5, dtype=np.float32) / 2,
    "weight": np.array([0, 1, 3, 1, 1], np.float32),
    "open": np.array([True, False, True, True, True]),
    "time": np.array([3, 9, 1, 7, 2]),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    hopfeed.build(TREE, folder / "tree")
    with Server(folder / "tree", hetero.build(hetero.SOURCE, folder / "typed")) as server:
        yield server


@pytest.fixture
def tree(stores):
    with stores.connect(graph="tree", format="torch") as data:
        yield data


@pytest.fixture
def typed(stores):
    with stores.connect(graph="typed", format="torch") as data:
        yield data


def one(data, fanouts, seeds, **options):
    [batch] = BlockLoader(data, fanouts, seeds, batch_size=100, **{"seed": 0} | options)
    return batch


@pytest.mark.parametrize("format", FORMATS)
def test_each_layer_expands_all_nodes_so_far(tree, format):
    inputs, outputs, blocks = one(tree, [-1, -1], [0], format=format)
    assert (inputs.tolist(), outputs.tolist()) == ([0, 1, 2, 3, 4, 5], [0])
    assert edge_list(blocks[0]) == [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2)]
    assert edge_list(blocks[1]) == [(1, 0), (2, 0)]
    sizes = [(b.num_src_nodes(), b.num_dst_nodes(), b.num_edges()) for b in blocks]
    assert sizes == [(6, 3, 5), (3, 1, 2)]
    check_blocks(TREE, blocks)


def test_the_last_fanout_is_the_seeds(tree):
    assert [block.num_edges() for block in one(tree, [0, -1], [0])[2]] == [0, 2]
    assert [block.num_edges() for block in one(tree, [-1, 0], [0])[2]] == [2, 0]


def test_each_layer_draws_afresh(tree):
    drawn = {tuple(edge_list(b)[0] for b in one(tree, [1, 1], [0], seed=n)[2]) for n in range(40)}
    assert len(drawn) == 4


@pytest.mark.parametrize("format", FORMATS)
def test_features_and_labels_have_dgls_names_too(tree, format):
    _, _, (first, last) = one(tree, [-1, -1], [2, 0], format=format)
    same(first.srcdata["feat"], first.srcdata["x"])
    same(first.edata["feat"], first.edata["edge_attr"])
    assert [last.dstdata[name].tolist() for name in ("y", "label", "labels")] == [[20, 0]] * 3
    assert last.dstdata["input_id"].tolist() == [0, 1]
    assert not any("y" in frame for frame in (first.srcdata, first.dstdata, last.srcdata))


def test_labels_travel_for_the_seeds_alone(data):
    def sent(**options):
        loader = BlockLoader(data, [5, 5], [0], seed=0, **options)
        [(inputs, _, _)] = loader
        return len(inputs), loader.stats.bytes

    rows, bare = sent(node_columns=[], label_columns=[])
    assert sent(node_columns=[])[1] == bare + 8
    assert sent(node_columns=["y"], label_columns=[])[1] == bare + 8 * rows


def test_dgls_prefetch_arguments_choose_the_columns(tree):
    _, _, [block] = one(
        tree,
        [-1],
        [0],
        prefetch_node_feats=["feat", "label"],
        prefetch_labels=["train_mask"],
        prefetch_edge_feats=["weight"],
    )
    assert set(block.srcdata) == {ID, "x", "feat", "y", "label", "labels"}
    assert set(block.dstdata) == {*block.srcdata, "train_mask", "input_id"}
    assert set(block.edata) == {ID, "weight"}
    with pytest.raises(NotFoundError, match="node_columns"):
        block.srcdata["train_mask"]


def test_a_column_with_dgls_name_is_not_covered(tree):
    tree.feat = -torch.arange(7)
    _, _, [block] = one(tree, [-1], [0], prefetch_node_feats=["feat", "x"])
    assert block.srcdata["feat"].tolist() == [0, -1, -2]


@pytest.mark.parametrize("format", FORMATS)
def test_assigned_columns_are_joined(tree, format):
    tree.y, tree.depth, tree.edge_rank = -torch.arange(7), torch.arange(7) + 50, torch.arange(5) + 7
    tree.title = "a tree"
    _, _, blocks = one(tree, [-1, -1], [1], format=format, edge_ids=False)
    assert blocks[0].srcdata["depth"].tolist() == [51, 53, 54]
    assert blocks[1].edata["edge_rank"].tolist() == [9, 10]
    assert blocks[1].dstdata["label"].tolist() == [-1]
    assert ID not in blocks[0].edata
    assert "title" not in {*blocks[0].srcdata, *blocks[0].edata}


def test_blocks_are_views_of_one_batch(tree):
    _, _, blocks = one(tree, [-1, -1], [0], format="numpy")
    features = blocks[0].srcdata["x"]
    for block in blocks:
        assert np.shares_memory(features, block.dstdata["feat"])
        assert np.shares_memory(features, block.srcdata["feat"])
    assert np.may_share_memory(blocks[0].edge_index, blocks[1].edge_index)


@pytest.mark.parametrize("format", FORMATS)
def test_isolated_and_repeated_seeds(tree, format):
    inputs, outputs, blocks = one(tree, [2, 2], [6], format=format)
    assert (inputs.tolist(), [block.num_edges() for block in blocks]) == ([6], [0, 0])
    inputs, outputs, [block] = one(tree, [2], [2, 2], format=format)
    assert (inputs.tolist(), outputs.tolist()) == ([2, 2, 5], [2, 2])
    assert [row.tolist() for row in block.edges()] == [[2, 2], [0, 1]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("etype", ["_E", ("_N", "_E", "_N")], ids=str)
def test_a_plain_graph_answers_to_dgls_names(tree, format, etype):
    options = {"prefetch_node_feats": {"_N": ["feat"]}, "format": format}
    loader = BlockLoader(tree, [{etype: -1}], {"_N": [1]}, **options)
    with loader.enable_cpu_affinity(loader_cores=[0], verbose=False):
        [(_, outputs, [block])] = loader
    assert (outputs["_N"].tolist(), edge_list(block)) == ([1], [(3, 1), (4, 1)])
    assert (block.num_src_nodes("_N"), block.num_edges(etype)) == (3, 2)


def test_the_forms_of_input_nodes(tree):
    forms = [tree.train_mask, tree.get_idx_split()["train"], TREE["train_mask"], [0, 1, 2]]
    for seeds in [*forms, ("node", [0, 1, 2]), torch.arange(3, dtype=torch.int32)]:
        assert one(tree, [1], seeds)[1].tolist() == [0, 1, 2]
    assert one(tree, [1], {"node": [4]})[1]["node"].tolist() == [4]
    assert len(one(tree, [1], None)[1]) == 7


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prob": "weight"}, (2, 0)),
        ({"weight_attr": "weight"}, (2, 0)),
        ({"mask": "open"}, (1, 0)),
        ({"edge_mask": TREE["open"]}, (1, 0)),
        ({"time_attr": "time", "input_time": [5]}, (1, 0)),
    ],
    ids=str,
)
def test_ineligible_edges_are_in_no_layer(tree, options, expected):
    for block in one(tree, [-1, -1], [0], **options)[2]:
        assert [edge for edge in edge_list(block) if edge[1] == 0] == [expected]


@pytest.mark.parametrize("format", FORMATS)
def test_each_seed_has_its_own_subgraph_in_time(tree, format):
    _, _, blocks = one(tree, [-1, -1], [0, 0], time_attr="time", input_time=[5, 10], format=format)
    check_blocks(TREE, blocks)
    first, owner = blocks[0], np.asarray(blocks[0].srcdata["batch"])
    sources, targets = map(np.asarray, first.edges())
    same(owner[sources], owner[targets])
    by_seed = [sorted(np.asarray(first.edata["time"])[owner[targets] == n]) for n in (0, 1)]
    assert by_seed == [[1, 3], [1, 2, 3, 7, 9]]
    assert blocks[1].dstdata["seed_time"].tolist() == [5, 10]


@pytest.mark.parametrize("format", FORMATS)
def test_ranks_take_equal_steps_and_mark_their_padding(tree, format):
    options = {"batch_size": 2, "world_size": 2, "shuffle": True, "format": format}
    ranks = [list(BlockLoader(tree, [2], range(5), rank=rank, **options)) for rank in (0, 1)]
    assert len(ranks[0]) == len(ranks[1])
    real = [seeds[~b[-1].dstdata["padding"]].tolist() for rank in ranks for _, seeds, b in rank]
    assert sorted(seed for seeds in real for seed in seeds) == [0, 1, 2, 3, 4]


def test_samplers_and_transform(tree):
    def labels(batch):
        return batch[2][-1].dstdata["y"].tolist()

    loader = BlockLoader(tree, [1], batch_sampler=[[4, 2], [6]], transform=labels)
    assert list(loader) == [[40, 20], [60]]
    loader = BlockLoader(tree, [1], tree.train_mask, sampler=[2, 0], transform=labels)
    assert list(loader) == [[20], [0]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"replace": True}, {"method": "labor"}], ids=str)
def test_a_resumed_epoch_goes_on_alike(data, graph, format, options):
    def loader(fanouts=(3, 2)):
        shuffled = {"batch_size": 64, "shuffle": True, "format": format}
        return BlockLoader(data, fanouts, data.train_mask, **shuffled, **options)

    first, resumed = loader(), loader()
    epoch = iter(first)
    check_blocks(graph, next(epoch)[2])
    resumed.load_state_dict(first.state_dict())
    assert contents(resumed) == contents(epoch) != []
    with pytest.raises(ArgumentError, match="fanouts"):
        loader((2, 3)).load_state_dict(first.state_dict())


def test_to_moves_a_copy(tree):
    _, _, [block] = one(tree, [-1], [0])
    moved = block.to("meta", non_blocking=True)
    for tensor in (moved.edge_index, moved.srcdata["x"], moved.dstdata["y"], moved.edata[ID]):
        assert tensor.is_meta
    assert not block.srcdata["x"].is_meta
    assert not block.edge_index.is_meta
    _, outputs, [block] = one(tree, [-1], [0], device="meta")
    assert {outputs.is_meta, block.edge_index.is_meta, block.dstdata["y"].is_meta} == {True}
    with pytest.raises(ArgumentError, match="format='torch'"):
        one(tree, [-1], [0], format="numpy")[2][0].to("meta")


@pytest.mark.parametrize("format", FORMATS)
def test_blocks_can_be_pickled_and_copied(tree, format):
    _, _, blocks = one(tree, [-1, -1], [0], format=format)
    check_blocks(TREE, pickle.loads(pickle.dumps(blocks)))
    check_blocks(TREE, copy.deepcopy(blocks))
    assert repr(blocks[1]) == "Block(num_src_nodes=3, num_dst_nodes=1, num_edges=2)"


@pytest.mark.parametrize("format", FORMATS)
def test_heterogeneous_blocks_are_by_type(typed, format):
    inputs, outputs, blocks = one(typed, [2, 3], {"paper": [5, 1]}, format=format)
    check_blocks(hetero.SOURCE, blocks)
    assert {key: ids.tolist() for key, ids in outputs.items()} == {"paper": [5, 1]}
    assert sorted(inputs) == blocks[0].srctypes == sorted(hetero.NODE_COUNTS)
    assert blocks[0].canonical_etypes == sorted(hetero.EDGE_COUNTS)
    same(blocks[0].srcdata["feat"]["author"], hetero.SOURCE["author"]["x"][inputs["author"]])
    same(blocks[1].dstdata["label"]["paper"], hetero.SOURCE["paper"]["y"][[5, 1]])
    # No edge leads from a tag.
    assert blocks[0].srcdata["x"]["tag"].shape == (0, 2)
    assert blocks[0]["writes"].num_dst_nodes() == blocks[0].num_dst_nodes("paper")
    assert blocks[0]["writes"].num_edges() == len(blocks[0].edata[ID][hetero.WRITES])


@pytest.mark.parametrize("format", FORMATS)
def test_seeds_of_several_types_share_batches(typed, format):
    seeds = {"tag": [6], "paper": typed["paper"].val_mask, "author": [3, 1, 4]}
    options = {"batch_size": 2, "shuffle": True, "seed": 0, "format": format}
    seen = {key: [] for key in seeds}
    for _, outputs, blocks in BlockLoader(typed, [2, 2], seeds, **options):
        check_blocks(hetero.SOURCE, blocks)
        assert 1 <= blocks[1].num_dst_nodes() == sum(map(len, outputs.values())) <= 2
        labels = hetero.SOURCE["paper"]["y"][np.asarray(outputs["paper"])]
        same(blocks[1].dstdata["label"]["paper"], labels)
        for key, ids in outputs.items():
            seen[key] += ids.tolist()
    papers = np.flatnonzero(hetero.SOURCE["paper"]["val_mask"]).tolist()
    assert [sorted(ids) for ids in seen.values()] == [[6], papers, [1, 3, 4]]


def test_fanouts_by_edge_type_in_either_form(typed):
    none = dict.fromkeys(hetero.EDGE_COUNTS, 0)
    layers = [none | {hetero.WRITTEN: 2}, none | {hetero.WRITES: 1}]
    batch = one(typed, layers, "paper")
    drawn = [[key for key in none if block.num_edges(key)] for block in batch[2]]
    assert drawn == [[hetero.WRITTEN], [hetero.WRITES]]
    lists = {key[1]: [layer[key] for layer in layers] for key in none}
    assert contents([one(typed, lists, "paper")]) == contents([batch])
    mixed = one(typed, [0, layers[1]], "paper")
    assert [block.num_edges() for block in mixed[2]] == [0, batch[2][1].num_edges()]


def test_label_columns_by_type(typed):
    options = {"prefetch_node_feats": {"author": ["feat"]}, "prefetch_labels": {"paper": ["label"]}}
    _, _, [block] = one(typed, [1], {"paper": [0]}, **options)
    assert (list(block.srcdata["x"]), list(block.dstdata["y"])) == (["author"], ["paper"])
    with pytest.raises(ArgumentError, match=r"label_columns.*'paper'"):
        BlockLoader(typed, [1], "paper", label_columns={"author": ["x"]})


def test_what_depends_on_one_type_says_so(typed):
    _, _, [block] = one(typed, [1], "paper")
    for use in (lambda: block.edge_index, lambda: block.size, block.edges):
        with pytest.raises(ArgumentError, match="type"):
            use()
    block.dstdata["h"] = {"paper": torch.ones(60)}
    assert list(block.dstnodes["paper"].data["h"].shape) == [60]


@needs_pyg
def test_pygs_layers_give_the_whole_graphs_output(data, graph):
    from torch_geometric.nn import GATConv, SAGEConv

    layers = [SAGEConv(6, 4), GATConv(4, 3)]
    expected = torch.from_numpy(graph["x"])
    _, seeds, blocks = one(data, [-1, -1], [7, 400, 3], format="pyg")
    x = blocks[0].srcdata["x"]
    for layer, block in zip(layers, blocks, strict=True):
        expected = layer(expected, torch.from_numpy(graph["edge_index"]))
        x = layer((x, x[: block.num_dst_nodes()]), block.edge_index, size=block.size)
    torch.testing.assert_close(x, expected[seeds])


@needs_pyg
def test_hetero_conv_gives_the_whole_graphs_output(typed):
    from torch_geometric.nn import HeteroConv, SAGEConv

    keys = (hetero.WRITES, hetero.WRITTEN, hetero.CITES, hetero.EXTENDS)
    layers = [HeteroConv({key: SAGEConv((-1, -1), 4) for key in keys}) for _ in range(2)]
    expected = {key: typed[key].x[:] for key in ("paper", "author")}
    _, seeds, blocks = one(typed, [-1, -1], {"paper": [9, 4]})
    x = blocks[0].srcdata["x"]
    for layer, block in zip(layers, blocks, strict=True):
        expected = layer(expected, {key: typed[key].edge_index[:] for key in keys})
        x = layer(block.bipartite(x), block.edge_index_dict, size_dict=block.size_dict)
    torch.testing.assert_close(x["paper"], expected["paper"][seeds["paper"]])


def test_dgls_tuning_arguments_change_nothing(tree):
    tuning = {"use_uva": True, "num_workers": 4, "fused": False, "use_prefetch_thread": True}
    defaults = {"edge_dir": "in", "use_ddp": False, "importance_sampling": 0, "prob": None}
    assert contents([one(tree, [1], [0], **tuning, **defaults)]) == contents([one(tree, [1], [0])])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fanouts": []}, "fanouts.*at least one"),
        ({"fanouts": 5}, "fanouts"),
        ({"fanouts": [-2]}, "fanouts"),
        ({"fanouts": [{"writes": 1}]}, "fanouts.*lacks"),
        ({"fanouts": [{"reads": 1}]}, "fanouts.*'reads'"),
        ({"fanouts": {key: [1] * len(key[1]) for key in hetero.EDGE_COUNTS}}, "fanouts.*lengths"),
        ({"input_nodes": {"book": [0]}}, "input_nodes.*'book'"),
        ({"label_columns": ["z"]}, "label_columns.*'z'"),
        ({"label_columns": "y"}, "label_columns is a list"),
        ({"prefetch_labels": ["y"], "label_columns": ["y"]}, "prefetch_labels.*label_columns"),
        ({"prob": "w", "weight_attr": "w"}, "prob.*weight_attr"),
        ({"edge_dir": "both"}, "edge_dir"),
        ({"use_ddp": True}, "use_ddp.*rank.*world_size"),
        ({"ddp_seed": 3}, "ddp_seed.*seed"),
        ({"importance_sampling": 1}, "importance_sampling"),
        ({"batch_dependency": 4}, "batch_dependency"),
        ({"subgraph_type": "induced"}, "subgraph_type"),
        ({"format": "jax"}, "format.*'dgl'"),
        ({"fanout": [1]}, "no argument 'fanout'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_when_the_loader_is_made(typed, options, words):
    with pytest.raises(hopfeed.Error, match=words):
        BlockLoader(typed, **{"fanouts": [1], "input_nodes": "paper"} | options)


@needs_dgl
def test_dgl_blocks_refuse_what_dgl_cannot_hold(tree):
    tree.name = list("abcdefg")
    with pytest.raises(ArgumentError, match=r"'name'.*node_columns"):
        one(tree, [1], [0], format="dgl")
    del tree.name
    with pytest.raises(ArgumentError, match="one device"):
        one(tree.to("meta", "x"), [1], [0], format="dgl")
