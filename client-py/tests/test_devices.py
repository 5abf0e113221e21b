"""Delivery to a GPU. Each test runs on the stand-in of `device_support`, and on CUDA if it can."""

import contextlib
import copy
import gc
import pickle
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import product
from types import SimpleNamespace

import hopfeed
import numpy as np
import pytest
import torch
from device_support import StandIn, keeps_tags, uses_tf32
from history_support import filled
from hopfeed._base import cuda
from hopfeed._batches.staging import Staging
from subgraph_support import LOADERS as SUBGRAPH_LOADERS
from support import needs_pyg
from transfer_support import FLOATS, GRAPH, LOADERS, bits, loader, unpacked
from walk_support import APVPA

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA GPU")
needs_dgl = pytest.mark.skipif(not find_spec("dgl"), reason="needs DGL: run `make test-peers`")
PAIRS = GRAPH["edge_index"][:, :60]
TIMED = {"time_attr": "y", "edge_label_time": torch.arange(60) % 5}
RANKED = {"rank": 1, "world_size": 2}


@pytest.fixture
def stand_in(monkeypatch):
    if not keeps_tags():
        pytest.skip("this torch does not keep the attributes of a storage")
    mode = StandIn()
    mode.patch(monkeypatch)
    cuda._side_stream.cache_clear()
    with mode:
        yield mode
    cuda._side_stream.cache_clear()
    assert mode.count_unprotected() == 0


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=[pytest.mark.cuda, needs_gpu])])
def no_waits(request):
    """Provides "cuda", and a context in which the host must not wait for it."""
    mode = request.getfixturevalue("stand_in") if request.param == "stand-in" else None

    @contextlib.contextmanager
    def on_stand_in():
        mode.waits.clear()
        yield
        assert mode.waits == []

    @contextlib.contextmanager
    def on_cuda():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return on_stand_in if mode else on_cuda


gpu = pytest.mark.usefixtures("no_waits")


@pytest.fixture(params=["connect", "open"])
def view(request, transfer_server):
    reach = getattr(transfer_server, request.param)
    with contextlib.ExitStack() as stack:
        yield lambda graph="plain", format="torch": stack.enter_context(
            reach(graph=graph, format=format)
        )


def tensors(value):
    """Those that are not empty, of anything that a loader yields."""
    if isinstance(value, torch.Tensor):
        return [value] if value.numel() else []
    value = unpacked(value)
    parts = value.values() if isinstance(value, Mapping) else value
    return [] if isinstance(value, int) else [each for part in parts for each in tensors(part)]


def places(value):
    return {"pinned" if each.is_pinned() else each.device.type for each in tensors(value)}


def steps(batches, no_waits):
    """One epoch. Its start may wait, to fill a cache or to read the seeds."""
    epoch = iter(batches)
    with no_waits():
        return list(epoch)


def check_delivery(make, no_waits):
    """`make` takes a loader's options."""
    expected = bits(make())
    for options, place in (({"device": "cuda"}, "cuda"), ({"pin_memory": True}, "pinned")):
        found = steps(make(**options), no_waits)
        assert places(found) == {place}
        assert bits(found) == expected


def test_the_stand_in_refuses_and_counts_as_cuda_does(stand_in):
    host = torch.arange(4)
    up = host.pin_memory().to("cuda", non_blocking=True)
    assert ((up + 1)[up].device, stand_in.waits) == (torch.device("cuda:0"), [])
    for mixed in (lambda: up + host, lambda: host[up], lambda: up.index_select(0, host)):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="numpy"):
        np.asarray([up[0]])
    waiting = [up.cpu, up.bincount, up.nonzero, up[0].item, host.cuda, host.pin_memory().cuda]
    waiting += [lambda: up[host], lambda: up[np.arange(2)], lambda: up[up > 1]]
    for count, each in enumerate([*waiting, lambda: host.to("cuda", non_blocking=True)], 1):
        each()
        assert len(stand_in.waits) == count


def test_the_stand_in_notices_races_between_streams(stand_in):
    side, own = torch.cuda.Stream(), torch.cuda.current_stream()
    with torch.cuda.stream(side):
        made = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="not have written"):
        made.sum()
    own.wait_event(side.record_event())
    assert (made.sum().item(), stand_in.count_unprotected()) == (2, 1)
    made.record_stream(own)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*product(LOADERS, [None, "int8", "int4"]), ("nodes", "float16"), ("typed nodes", "bfloat16")],
)
def test_a_device_gets_the_bits_that_the_host_does(view, no_waits, kind, dtype):
    graph = LOADERS[kind][0]
    dtypes = dict.fromkeys(FLOATS if graph == "plain" else ["x"], dtype)
    options = {"transfer_dtype": dtypes, "aggregate": "mean" if dtype in ("int8", "int4") else None}
    data = view(graph)
    check_delivery(lambda **own: loader(data, kind, **options, **own), no_waits)
    expected = bits(loader(data, kind, **options))
    for names in ([], ["x", "y"]):
        cached = loader(data.to("cuda", *names), kind, device="cuda", cache=0.2, **options)
        assert bits(steps(cached, no_waits)) == expected
        assert cached.stats.hit_bytes


@pytest.mark.parametrize(
    ("kind", "directed"),
    [*product(["nodes", "typed nodes"], [True, False]), ("typed blocks", True)],
)
def test_ranked_pairs_go_up_with_their_scores(view, no_waits, kind, directed):
    data, options = view(LOADERS[kind][0]), {"method": "ppr", "directed": directed}
    check_delivery(lambda **own: loader(data, kind, ppr_eps=0.01, **options, **own), no_waits)
    batches = steps(loader(data.to("cuda"), kind, ppr_eps=0.01, **options), no_waits)
    if kind == "typed nodes":
        assert places([each.ppr_weight_dict for each in batches]) == {"cuda"}


@pytest.mark.parametrize("make", SUBGRAPH_LOADERS.values(), ids=SUBGRAPH_LOADERS)
def test_subgraphs_go_up_with_their_norms_and_roots(view, no_waits, make):
    data = view()
    for options in ({"transfer_dtype": "int8", "cache": 0.2}, {"fixed_shapes": True, **RANKED}):
        check_delivery(partial(make, data, seed=0, **options), no_waits)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_undequantized_rows_go_up_with_their_scales_and_levels(view, no_waits, dtype):
    options = {"transfer_dtype": dict.fromkeys(FLOATS, dtype), "dequantize": False}
    data, options = view(), options | {"aggregate": "sum"}
    check_delivery(lambda **own: loader(data, **options, **own), no_waits)
    expected = bits(loader(data, **options))
    for names in ([], ["x", "cube"]):
        cached = loader(data.to("cuda", *names), device="cuda", cache=0.2, **options)
        assert bits(steps(cached, no_waits)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"edge_label": torch.arange(60) % 3, "neg_sampling": "binary"},
        {"edge_label": np.ones((60, 2)), "input_id": torch.arange(60), **RANKED},
        {"neg_sampling": ("binary", 2), **TIMED},
        {"neg_sampling": ("triplet", 3), **TIMED},
        {"edge_label_index": None, "edge_label": "edge_attr", "batch_size": 1500},
    ],
    ids=["labels", "ranks", "times", "triplets", "stored labels"],
)
@pytest.mark.parametrize("make", [hopfeed.LinkNeighborLoader, hopfeed.LinkBlockLoader])
def test_labels_negatives_and_times_need_no_wait(view, no_waits, make, options):
    data, options = view(), {"edge_label_index": PAIRS, "batch_size": 16, "seed": 1} | options
    check_delivery(lambda **own: make(data, [2], **options, **own), no_waits)


@pytest.mark.parametrize("kind", ["nodes", "blocks"])
def test_assigned_columns_need_no_wait(view, no_waits, kind):
    data = view()
    data.again, data.mine, data.array = data.x, torch.rand(3, 500).T, np.arange(500)
    data.of_edges, data.face = torch.arange(4000), torch.rand(2, 500)
    data.whole, data.by_name = torch.rand(3, 4)[:, ::2], torch.tensor(2.0)
    timed = {"time_attr": "y", "input_time": torch.arange(40) % 5} if kind == "nodes" else {}
    check_delivery(lambda **own: loader(data, kind, **timed, **own), no_waits)
    expected = bits(loader(data, kind))
    assert bits(steps(loader(data.to("cuda"), kind), no_waits)) == expected


@gpu
def test_an_assigned_parameter_of_the_host_gets_its_gradient(view):
    data = view()
    data.learned = learned = torch.nn.Parameter(torch.rand(500, 2))
    batch = next(iter(loader(data, device="cuda")))
    batch.learned.sum().backward()
    assert torch.equal(learned.grad[:, 0].nonzero()[:, 0], batch.n_id.cpu().sort().values)


@pytest.mark.parametrize("kind", LOADERS)
def test_fixed_shapes_need_no_wait(view, no_waits, kind):
    data = view(LOADERS[kind][0])
    check_delivery(lambda **own: loader(data, kind, fixed_shapes=True, **own), no_waits)


def test_an_automatic_cache_takes_a_quarter_of_the_gpu(view, stand_in, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (400 * 37 * 4, 1 << 30))
    cached = loader(view(), node_columns=["x"], device="cuda", cache="auto")
    gc.collect()
    assert bits(cached) == bits(loader(view(), node_columns=["x"]))
    assert cached.stats.fill_bytes == 100 * 37 * 4


def test_history_needs_no_wait(view, no_waits):
    data = view()
    options = {"history": ["x", filled(data)[0]], "transfer_dtype": "float16", "cache": 0.3}
    check_delivery(lambda **own: loader(data, "blocks", **options, **own), no_waits)


@pytest.mark.parametrize("cache", [None, 0.002, 1.0])
def test_empty_batches_and_samples(view, no_waits, cache):
    data, options = view(), {"transfer_dtype": "int8", "cache": cache, "seed": 1}

    def make(**own):
        return hopfeed.NeighborLoader(data, [2], [7], pad=False, **RANKED, **options, **own)

    on_host, on_gpu = make(), make(device="cuda")
    assert [len(batch.n_id) for batch in on_host] == [0]
    assert bits(steps(on_gpu, no_waits)) == bits(on_host)
    on_gpu.sample([0])
    for nodes in ([3], [], range(200), [4, 4]):
        with no_waits():
            batch = on_gpu.sample(nodes)
        assert batch.x.is_cuda
        assert bits(batch) == bits(on_host.sample(nodes))


def test_rows_and_ids_go_up_as_they_travelled(view, stand_in):
    batches = loader(view(), device="cuda", transfer_dtype="int8", aggregate="sum")
    assert {batch.x_agg.hopfeed_aggregate for batch in batches} == {"sum"}
    # `input_id` is made on the host.
    assert stand_in.uploaded == batches.stats.bytes + 40 * 8


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
@pytest.mark.parametrize("cache", [None, 1.0])
def test_the_core_receives_into_pinned_memory(view, stand_in, options, cache):
    options = options | {"cache": cache, "transfer_dtype": "float16", "prefetch": 1}
    epoch = iter(loader(view(), input_nodes=range(480), batch_size=120, **options))
    # The first batch tells the sizes.
    next(epoch)
    stand_in.copied_to_pin = 0
    assert len(list(epoch)) == 3
    assert stand_in.copied_to_pin <= 3 * 120 * 8


@gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_edges_that_lack_their_last_hop_stay_marked(view, options):
    batch = next(iter(hopfeed.NeighborLoader(view(), [2], aggregate="sum", **options)))
    assert (batch.edge_index.numel(), batch.edge_index.hopfeed_aggregate) == (0, "sum")


def test_the_next_batch_goes_up_beside_the_step(view, stand_in):
    epoch = iter(loader(view(), device="cuda"))
    assert epoch._prefetcher._calls[1]._call.wait(30)
    first, before = next(epoch), stand_in.uploaded
    second = next(epoch)
    assert stand_in.uploaded - before == second.input_id.nbytes
    assert before > first.x.nbytes + second.x.nbytes


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_nothing_is_pinned_or_moved(view):
    batches = list(loader(view(), "blocks", pin_memory=True, use_uva=True))
    assert places(batches) == {"cpu"}


@gpu
def test_numpy_batches_are_neither_pinned_nor_moved(view):
    inputs, _, _ = next(iter(loader(view(format="numpy"), "blocks", pin_memory=True, use_uva=True)))
    assert isinstance(inputs, np.ndarray)


@gpu
@pytest.mark.parametrize("kind", ["blocks", "typed link blocks"])
def test_use_uva_means_the_current_gpu(view, kind):
    data = view(LOADERS[kind][0])
    assert places(next(iter(loader(data, kind, use_uva=True)))) == {"cuda"}
    for options in ({"use_uva": False}, {"use_uva": True, "device": "cpu"}):
        assert places(next(iter(loader(data, kind, **options)))) == {"cpu"}


def test_sample_on_another_thread_goes_to_the_trainers_gpu(view, stand_in):
    def device_of_sample(batches):
        def sample():
            with stand_in:
                return batches.sample([0]).x.device

        with ThreadPoolExecutor(1) as scorer:
            return str(scorer.submit(sample).result())

    torch.cuda.set_device(3)
    batches = loader(view(), device="cuda")
    assert device_of_sample(batches) == "cuda:3"
    torch.cuda.set_device(2)
    assert str(pickle.loads(pickle.dumps(batches)).sample([0]).x.device) == "cuda:2"
    assert str(next(iter(batches)).x.device) == device_of_sample(batches) == "cuda:2"


@gpu
def test_after_to_the_ids_index_the_hosts_tensors(view):
    data = view().to("cuda")
    batch = next(iter(loader(data)))
    assert places([batch.x, batch.edge_index]) == {"cuda"}
    assert torch.equal(GRAPH["x"][batch.n_id], batch.x.cpu())
    assert torch.equal(GRAPH["edge_attr"][batch.e_id], batch.edge_attr.cpu())
    assert torch.equal(torch.arange(40)[batch.input_id], batch.n_id[:24])
    # As in DGL, blocks are whole on their graph's device.
    assert places(next(iter(loader(data, "blocks")))) == {"cuda"}
    assert next(iter(loader(data.to("cuda", "n_id")))).n_id.is_cuda


@gpu
def test_each_attribute_may_have_its_own_device(view):
    data = view()
    data.again, data.mine, data.listed = data.x, torch.arange(500), list(range(500))
    data.of_edges = torch.arange(4000)
    expected = bits(loader(data, transfer_dtype="int8"))
    for names in (["x"], ["again"], ["n_id", "mine", "e_id"], []):
        moved = copy.copy(data).to("cuda", *names)
        assert bits(loader(moved, transfer_dtype="int8", cache=0.5, pin_memory=True)) == expected
        batch = next(iter(loader(moved)))
        assert batch.x.data_ptr() != batch.again.data_ptr()
        assert batch.x.is_cuda == (names in (["x"], []))


SEEDS, ORDER = torch.arange(10, 50), torch.arange(39, 0, -2)
ARGUMENTS = {
    "seeds": lambda to: {"input_nodes": to(SEEDS), "input_id": to(SEEDS + 1)},
    "listed seeds": lambda to: {"input_nodes": list(to(SEEDS)), "input_id": list(to(SEEDS))},
    "mask": lambda to: {"input_nodes": to(GRAPH["val_mask"])},
    "times": lambda to: {"time_attr": to(GRAPH["y"]), "input_time": to(SEEDS % 5)},
    "weights": lambda to: {"input_weight": to(SEEDS.float()), "shuffle": None},
    "edge mask": lambda to: {"edge_mask": to(torch.arange(4000) % 2 == 0)},
    "sampler": lambda to: {"sampler": to(ORDER), "shuffle": None},
    "subset": lambda to: {
        "sampler": torch.utils.data.SubsetRandomSampler(to(ORDER)),
        "shuffle": None,
    },
    "batches": lambda to: {
        "batch_sampler": [to(ORDER[:5]), list(to(ORDER[5:]))],
        "shuffle": None,
        "batch_size": 1,
    },
    "pairs": lambda to: {"edge_label_index": to(PAIRS), "edge_label": to(torch.arange(60))},
    "pair of ends": lambda to: {"edge_label_index": tuple(to(PAIRS))},
}


@gpu
@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_may_be_on_the_gpu(view, name):
    data, kind = view(), "links" if "pair" in name else "nodes"
    on_host, on_gpu = (ARGUMENTS[name](to) for to in (torch.Tensor.cpu, torch.Tensor.cuda))
    assert bits(loader(data, kind, **on_gpu)) == bits(loader(data, kind, **on_host))


@gpu
def test_sample_and_edge_ids_may_be_on_the_gpu(view):
    data = view()
    nodes, links = loader(data), loader(data, "links")
    assert bits(nodes.sample(SEEDS.cuda())) == bits(nodes.sample(SEEDS))
    assert bits(links.sample(list(PAIRS.cuda()))) == bits(links.sample(PAIRS))
    found, expected = (
        bits(hopfeed.LinkBlockLoader(data, [2], ids, batch_size=16, seed=1))
        for ids in (SEEDS.cuda(), SEEDS)
    )
    assert found == expected


def test_mps_is_fed_on_the_trainers_thread(view, stand_in):
    """The stand-in is there for this thread alone, so no other could have made these tensors."""
    data, options = view(), {"transfer_dtype": "int8", "cache": 0.2, "node_columns": ["x", "y"]}
    batches = list(loader(data, "links", device="mps", **options))
    assert (places(batches), stand_in.copied_to_pin) == ({"mps"}, 0)
    assert bits(batches) == bits(loader(data, "links", **options))


@gpu
def test_ids_from_two_to_the_31_stay_positive():
    ids = [0, 2**31, 2**32 - 1]
    reply = SimpleNamespace(arrays={"ids": np.array(ids, np.uint32)})
    assert Staging({}, {}, ())._ids(reply, {}, "ids", torch.device("cuda")).tolist() == ids


@gpu
def test_a_cache_filled_in_inference_mode_serves_training(view):
    batches = loader(view(), device="cuda", cache=1.0)
    with torch.inference_mode():
        list(batches)
    weight, x = torch.ones(37, device="cuda", requires_grad=True), next(iter(batches)).x
    (x * weight).sum().backward()
    torch.testing.assert_close(weight.grad.cpu(), x.cpu().sum(0), rtol=1e-3, atol=0.1)


@gpu
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"pin_memory": True}])
def test_kept_batches_are_not_overwritten(view, options):
    batches = list(loader(view(), input_nodes=range(400), batch_size=40, **options))
    assert all(torch.equal(each.x.cpu(), GRAPH["x"][each.n_id.cpu()]) for each in batches)


@gpu
def test_a_step_may_have_a_stream_of_its_own(view):
    batches = loader(view(), "links", device="cuda", cache=0.5)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert bits(batches) == bits(loader(view(), "links"))


@pytest.mark.cuda
@needs_gpu
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_slow_step_reads_its_own_batch(wide_server, wide_graph, has_own_stream):
    """The host drops each batch long before the GPU gets to it."""
    data, x = wide_server.connect(format="torch"), torch.from_numpy(wide_graph["x"]).cuda()
    batches = hopfeed.NeighborLoader(data, [4, 4], range(2000), batch_size=40, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()) if has_own_stream else contextlib.nullcontext():
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for batch in batches:
            torch.cuda._sleep(50_000_000)
            wrong += (batch.x != x[batch.n_id]).sum()
        assert wrong.item() == 0


@needs_dgl
@pytest.mark.parametrize("sampler", ["Uniform", "GlobalUniform"])
def test_dgls_graphs_need_no_wait(view, no_waits, sampler, request, monkeypatch):
    import dgl

    data, negatives = view(), getattr(dgl.dataloading.negative_sampler, sampler)(3)
    options = {"negative_sampler": negatives, "format": "dgl", "batch_size": 16, "seed": 1}
    options |= {"node_columns": ["x"]}

    def contents(batches):
        graphs = [each for _, *pairs, blocks in batches for each in (*pairs, *blocks)]
        return bits([[each.edges(), dict(each.srcdata), dict(each.edata)] for each in graphs])

    expected = contents(hopfeed.LinkBlockLoader(data, [2, 2], PAIRS, **options))
    with monkeypatch.context() as patch:
        if "stand_in" in request.fixturenames:
            # DGL's library sees the stand-in's memory as the host's, which it is.
            patch.setattr(dgl.DGLGraph, "device", torch.device("cuda:0"))
        batches = hopfeed.LinkBlockLoader(data, [2, 2], PAIRS, device="cuda", **options)
        found = steps(batches, no_waits)
        assert found[0][-1][0].srcdata["x"].is_cuda
    assert contents(found) == expected


@pytest.fixture
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@needs_pyg
@gpu
@pytest.mark.parametrize("is_assigned", [False, True])
def test_infer_accepts_a_model_under_tf32(tmp_path, tf32, is_assigned):
    from torch_geometric.nn import GraphSAGE

    torch.manual_seed(0)
    x, edge_index = torch.randn(100, 602), torch.randint(100, (2, 400))
    hopfeed.build({"x": x, "edge_index": edge_index}, tmp_path / "wide")
    model = GraphSAGE(602, 256, 3, 47).eval()
    expected = model(x, edge_index).detach()
    with hopfeed.open(tmp_path / "wide") as data:
        if is_assigned:
            data.x = x.cuda()
        found = hopfeed.infer(model, data, device="cuda")
    torch.testing.assert_close(found.values, expected, rtol=0, atol=0.01)
    assert uses_tf32()
    assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("negatives", [0, 2])
@pytest.mark.parametrize("name", ["directed", "library"])
def test_walks_are_cut_on_the_device(graph_of, no_waits, name, negatives):
    sizes = {"walk_length": 8, "context_size": 4, "num_negative_samples": negatives}
    if name == "library":
        model = hopfeed.nn.MetaPath2Vec(graph_of(name), 4, APVPA, **sizes)
    else:
        model = hopfeed.nn.Node2Vec(graph_of(name), 4, **sizes)
    options = {"batch_size": 2, "shuffle": True, "seed": 0}
    check_delivery(lambda **place: model.loader(**options, **place), no_waits)
    nodes = torch.arange(3).cuda()
    assert places(model.sample(nodes)) == {"cuda"}
    assert places(hopfeed.random_walk(graph_of("ring"), nodes, 3)) == {"cuda"}


def test_a_splits_links_and_assigned_rows_reach_the_device(served, no_waits):
    def split_on(device):
        data, transforms = served("multi"), hopfeed.transforms
        data.w = torch.arange(data.num_edges, dtype=torch.float32).to(device)
        data = transforms.AddSelfLoops("w", "max")(transforms.ToUndirected()(data))
        return transforms.RandomLinkSplit(neg_sampling_ratio=0.2, seed=0)(data)[1]

    host, moved = split_on("cpu"), split_on("cuda")
    assert places(moved.w) == {"cuda"}
    assert moved.w.tolist() == host.w.tolist()
    links = ([2], host.edge_label_index, host.edge_label)
    options = {"batch_size": 16, "seed": 0}
    check_delivery(
        lambda **place: hopfeed.LinkNeighborLoader(host, *links, **options, **place), no_waits
    )
