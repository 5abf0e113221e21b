"""What only a real GPU can show. `test_devices.py` has the tests that also run on the stand-in."""

import contextlib
import copy
import os
import re
import runpy
import socket
import subprocess
import sys
from unittest import mock

import hopfeed
import pytest
import torch
from history_support import private
from hopfeed._base import cuda
from support import ROOT, Server, cli, needs_pyg
from test_devices import needs_gpu, tensors
from test_fixed_shapes import masked_loss
from torch.testing import assert_close
from transfer_support import bits, loader

pytestmark = [pytest.mark.cuda, needs_gpu]
EXAMPLES = ROOT / "client-py/examples"
# About 5 ms of a GPU's clock, in which the host takes several batches.
SLOW_CYCLES = 10_000_000
PADDED = ("x", "edge_index", "y", "pad_input_mask")


@pytest.fixture(params=["connect", "open"])
def wide(request, wide_server):
    with getattr(wide_server, request.param)(format="torch") as data:
        yield data


def checksum(batch):
    """It depends on every byte and its place, and the host does not wait for it."""
    flat = torch.cat([each.flatten().view(torch.uint8) for each in tensors(batch)])
    return (flat * torch.arange(1, len(flat) + 1, device=flat.device)).sum()


@pytest.mark.parametrize("slow", ["step", "step on its own stream", "upload"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transfer_dtype": "int4", "cache": 0.3, "aggregate": "mean"},
        {"transfer_dtype": "int8", "cache": 1.0, "fixed_shapes": True, "prefetch": 8},
    ],
    ids=["plain", "quantized", "padded"],
)
def test_no_batch_changes_while_one_stream_lags(wide, options, slow):
    """The host drops each batch, and its pinned buffers, long before the GPU gets to them."""

    def make(**own):
        settings = {"batch_size": 16, "shuffle": True, "seed": 1} | options | own
        return hopfeed.NeighborLoader(wide, [3, 3], range(3200), **settings)

    expected, found = [int(checksum(batch)) for batch in make()], []
    own = torch.cuda.Stream() if "own" in slow else torch.cuda.current_stream()
    side = cuda._side_stream(torch.device("cuda", torch.cuda.current_device()))
    with torch.cuda.stream(own):
        for batch in make(device="cuda"):
            with torch.cuda.stream(side) if slow == "upload" else contextlib.nullcontext():
                torch.cuda._sleep(SLOW_CYCLES)
            found.append(checksum(batch))
        assert torch.stack(found).tolist() == expected


def test_a_pinned_batch_outlives_the_scripts_own_copy(wide, wide_graph):
    x, wrong = torch.from_numpy(wide_graph["x"]).cuda(), []
    for batch in hopfeed.NeighborLoader(wide, [3, 3], range(3200), batch_size=16, pin_memory=True):
        torch.cuda._sleep(SLOW_CYCLES)
        rows, ids = (each.to("cuda", non_blocking=True) for each in (batch.x, batch.n_id))
        wrong.append((rows != x[ids]).sum())
    assert torch.stack(wrong).tolist() == [0] * 200


def test_an_automatic_cache_is_sized_by_the_gpus_free_memory(wide, wide_graph, monkeypatch):
    def filled():
        options = {"node_columns": ["x"], "batch_size": 64, "seed": 1}
        cached = hopfeed.NeighborLoader(
            wide, [3], range(256), device="cuda", cache="auto", **options
        )
        assert bits(cached) == bits(hopfeed.NeighborLoader(wide, [3], range(256), **options))
        return cached.stats.fill_bytes

    whole = wide_graph["x"].nbytes
    assert filled() == whole
    # So many ranks share this GPU that a quarter of each one's part is about half of the column.
    ranks = torch.cuda.mem_get_info()[0] // (2 * whole) * torch.cuda.device_count()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert 0 < filled() < 0.75 * whole


def test_rows_of_the_gpu_are_written_to_a_history_once_they_are_computed(data):
    history, rows = private(data), torch.rand(data.num_nodes, 4)
    on_gpu, ids = rows.cuda(), torch.arange(len(rows), device="cuda")
    torch.cuda._sleep(10 * SLOW_CYCLES)
    history.write(ids, on_gpu * 2)
    assert bits(history[:]) == bits(rows * 2)


@needs_pyg
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_our_layers_give_the_outputs_of_the_cpu(connect, dtype):
    from hopfeed.nn import Dequantize, GraphSAGE

    data, options = connect(), {"transfer_dtype": {"x": dtype}, "aggregate": "mean"}
    model = GraphSAGE(37, 8, 2, 5)
    on_gpu, layer = copy.deepcopy(model).cuda(), Dequantize()
    quantized = loader(data, device="cuda", dequantize=False, **options)
    for plain, batch in zip(loader(data, **options), quantized, strict=True):
        x, x_agg = layer.of(batch), layer.of(batch, "x_agg")
        assert bits([x, x_agg]) == bits([plain.x, plain.x_agg])
        expected = model(plain.x, plain.edge_index, x_agg=plain.x_agg)
        found = on_gpu(x, batch.edge_index, x_agg=x_agg)
        assert_close(found.cpu(), expected, rtol=1e-3, atol=1e-3)


@pytest.fixture
def padded(data):
    """A model, its loss as a function of the tensors in `PADDED`, and a loader for it."""
    pyg = pytest.importorskip("torch_geometric.nn", reason="PyG is not installed")
    model = pyg.GraphSAGE(data.num_features, 8, 2, 5).cuda()
    sizes = {"nodes": [49, 145, 289], "edges": [144, 288]}
    batches = hopfeed.NeighborLoader(
        data, [3, 2], batch_size=48, shuffle=True, device="cuda", fixed_shapes=sizes
    )
    return model, lambda x, edges, y, mask: masked_loss(model(x, edges), y, mask), batches


def with_gradients(loss, model):
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def test_a_captured_cuda_graph_replays_on_padded_batches(padded):
    model, loss, batches = padded
    first = next(iter(batches))
    inputs, graph = [first[name].clone() for name in PADDED], torch.cuda.CUDAGraph()
    # A capture cannot load kernels or make handles, so one step comes before it.
    with_gradients(loss(*inputs), model)
    for index, batch in enumerate(batches):
        # The capture is in mid-epoch, with calls and an upload in flight.
        if index == 0:
            with torch.cuda.graph(graph):
                outputs = with_gradients(loss(*inputs), model)
        given = [batch[name] for name in PADDED]
        for target, source in zip(inputs, given, strict=True):
            target.copy_(source)
        graph.replay()
        assert_close(outputs, with_gradients(loss(*given), model))
    assert batch.batch_size == 500 % 48


def test_a_model_is_compiled_once_into_cuda_graphs(padded):
    model, loss, batches = padded
    compiled = torch.compile(loss, mode="reduce-overhead", dynamic=False, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in batches:
            torch.compiler.cudagraph_mark_step_begin()
            given = [batch[name] for name in PADDED]
            found, expected = (with_gradients(each(*given), model) for each in (compiled, loss))
            assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert batch.batch_size == 500 % 48


def test_lightning_gets_the_batches_of_the_cpu_on_its_gpu(data):
    from test_lightning import OPTIONS, LightningNodeData, fit

    # Lightning leaves its seed and its ranks in the environment.
    with mock.patch.dict(os.environ):
        on_host, on_gpu = (
            fit(LightningNodeData(data, **OPTIONS), accelerator=each, devices=1)
            for each in ("cpu", "cuda")
        )
    assert bits(on_gpu.seen) == bits(on_host.seen)
    assert {each.device.type for each in tensors(on_gpu.seen)} == {"cuda"}


@needs_pyg
@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("train_sage.py --epochs=1", 0.9),
        ("train_sage.py --epochs=1 --aggregate=mean --transfer-dtype=int4 --cache=0.2", 0.9),
        ("train_links.py --epochs=2", 0.93),
        ("train_vrgcn.py --epochs=3 --batch-size=512 --hidden=16", 0.7),
        ("infer_sage.py --epochs=1", 0.9),
        ("train_rgcn.py", 0.77),
    ],
)
def test_an_example_learns(command, least, monkeypatch, capsys, request):
    script, *flags = command.split()
    source = [str(request.getfixturevalue("acm"))] if script == "train_rgcn.py" else []
    monkeypatch.setattr(sys, "argv", [script, *source, *flags, "--device=cuda"])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert float(re.findall(r"\d\.\d+", capsys.readouterr().out)[-1]) > least


def python(*arguments):
    loopback = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
    environment = os.environ | loopback | {"NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "VERSION"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def one_rank(script, *arguments):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=1", *meeting]
    said = python(*launch, EXAMPLES / script, *arguments, "--device=cuda")
    assert "NCCL version" in said
    return said


@needs_pyg
def test_a_rank_trains_over_nccl():
    said = one_rank("train_ddp.py", "--epochs=1")
    assert float(re.search(r"test accuracy: (\S+)", said)[1]) > 0.9


@needs_pyg
def test_the_fraud_example_learns_and_resumes(tmp_path):
    from test_fraud import OPTIONS, make_payments

    make_payments(tmp_path)
    built = cli("build", tmp_path / "store", "--spec", tmp_path / "graph.toml")
    assert built.returncode == 0, built.stderr
    with Server(tmp_path / "store") as server:
        flags = [server.uri, *OPTIONS, f"--checkpoint={tmp_path / 'model.pt'}"]
        runs = [one_rank("fraud/train_fraud.py", *flags) for _ in range(2)]
    first, resumed = (float(re.search(r"test: \D+(\S+)", each)[1]) for each in runs)
    assert first > 0.6
    assert "epoch" not in runs[1]
    assert resumed == pytest.approx(first, abs=0.01)


def test_the_shop_example_learns(tmp_path):
    pytest.importorskip("relbench")
    python(EXAMPLES / "shop/make_tables.py", tmp_path, "--customers=600")
    flags = [f"--spec={tmp_path / 'warehouse/graph.toml'}", f"--tasks={tmp_path / 'tasks'}"]
    flags += ["--batch-size=64", "--device=cuda"]
    said = python(EXAMPLES / "shop/train_shop.py", tmp_path / "store", *flags)
    auc, recall, chance = map(float, re.findall(r"\d\.\d+", said))
    assert auc > 0.75
    assert recall > 3 * chance
