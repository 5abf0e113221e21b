"""An edit through a view of a stored column is an error, and a copy is the script's own."""

import copy
import io
import pickle

import hopfeed
import numpy as np
import pytest
import torch
from sampling_support import once
from support import needs_pyg

VIEWS = """
x[:]; x[2:9]; x[::2]; x[3]; x[3, 1]; x[:, 0]; x[..., 1:]; x[None]; x.T; x.reshape(-1); x.ravel()
x.squeeze(); x.swapaxes(0, 1); x[:][1:][0]; next(iter(x)); x.diagonal(); x.real; x.T[0]
"""
TORCH_VIEWS = """
x.view(-1); x.data; x.detach(); x.cpu(); x.to("cpu"); x.to(torch.float32); x.float(); x.t(); x.mT
x.contiguous(); x.flatten(); x.narrow(0, 1, 2); x.select(1, 0); x.split(2)[1]; x.unbind(1)[0]
x.chunk(2, 1)[0]; x.permute(1, 0); x.unsqueeze(0); x.view(torch.int32); x.expand(1, 500, 6)
torch.as_tensor(x); torch.asarray(x); torch.squeeze(input=x); x[:].data; x[:].detach().T
x[torch.tensor(3)]; x.type_as(x); copy.copy(x[:]); torch.nn.functional.dropout(x, training=False)
"""
ARRAY_VIEWS = "np.asarray(x); np.asarray(x[:5]); np.reshape(np.asarray(x), -1)"
COPIES = """
x[[1, 2]]; x[x[:, 0] > 0]; x[:, [0]]; x + 0; x[:] * 1; x[:][[3]]; np.array(x); np.array(x[:5])
np.asarray(x, np.float64); copy.deepcopy(x[:]); pickle.loads(pickle.dumps(x[:4]))
"""
TORCH_COPIES = """
x.clone(); x[:, 0].clone(); x.view(-1).clone(); x.double(); x.T.contiguous(); x.T.reshape(-1)
x.to("cpu", copy=True); x.numpy().copy(); torch.cat([x[:2], x]); torch.zeros_like(x[:]); x.max(1)[0]
"""
EDITS = "v[...] = 0; v += 1; v *= 2"
TORCH_EDITS = """
v.zero_(); v.data.fill_(1); torch.neg(v, out=v); torch.nn.init.ones_(v); v.numpy()[...] = 0
torch.nn.functional.relu(v, True); torch.relu_(v); v.apply_(abs); torch._foreach_zero_([v])
"""


def listed(*texts):
    return [each.strip() for each in ";".join(texts).replace("\n", ";").split(";") if each.strip()]


def run(expression, x):
    return eval(expression, {"x": x, "copy": copy, "np": np, "pickle": pickle, "torch": torch})


def first_batch(data):
    return next(iter(hopfeed.NeighborLoader(data, [2], batch_size=500)))


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_view_reads_as_in_memory_and_refuses_edits(server, graph, format):
    data, is_torch = server.view(format=format), format == "torch"
    exact = torch.from_numpy(graph["x"]) if is_torch else graph["x"]
    for expression in listed(VIEWS, ARRAY_VIEWS, TORCH_VIEWS * is_torch, "x.numpy()" * is_torch):
        view = run(expression, data.x)
        is_tensor = isinstance(view, torch.Tensor)
        for edit in [] if np.isscalar(view) else listed(EDITS, TORCH_EDITS * is_tensor):
            with pytest.raises(ValueError, match=r"edit a copy from \.clone|read-only"):
                exec(edit, globals(), {"v": view})
        assert np.array_equal(view, run(expression, exact)), expression


@pytest.mark.parametrize("format", ["numpy", "torch"])
def test_a_copy_is_ordinary_and_free(server, graph, format):
    data, is_torch = server.view(format=format), format == "torch"
    exact = torch.from_numpy(graph["x"]) if is_torch else graph["x"]
    for expression in listed(COPIES, TORCH_COPIES * is_torch):
        found, expected = run(expression, data.x), run(expression, exact)
        assert type(found) is type(expected), expression
        assert np.array_equal(found, expected), expression
        found[...] = 7
    assert np.array_equal(data.x, graph["x"])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_labels_cannot_seem_to_be_hidden(data, mode):
    with mode(), pytest.raises(hopfeed.ArgumentError, match=r"'y' is on the server.*data\.y = "):
        data.y.view(-1)[data.val_mask] = -1
    with mode(), pytest.raises(hopfeed.ArgumentError, match="'x' is on the server"):
        torch.nn.functional.embedding(torch.tensor([0]), data.x[:], max_norm=0.1)


@pytest.mark.parametrize("format", ["numpy", "torch"])
@pytest.mark.parametrize("expression", ["x[:]", "x.reshape(-1)", "np.asarray(x)"])
def test_an_assigned_view_takes_edits(server, graph, format, expression):
    data = server.view(format=format)
    data.y = run(expression, data.y)
    data.y.reshape(-1)[graph["val_mask"]] = -1
    assert np.array_equal(first_batch(data).y, np.where(graph["val_mask"], -1, graph["y"]))


def test_views_serve_as_any_tensor(data, graph):
    exact, x = torch.from_numpy(graph["x"]), data.x[:]
    assert (f"{data.x[0, 0]:.2f}", repr(x[:2])) == (f"{exact[0, 0]:.2f}", repr(exact[:2]))
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True), x)
    assert data.y[:].unsqueeze_(1).shape == (500, 1)

    frozen = torch.nn.Embedding.from_pretrained(data.x[:]).to("cpu")
    assert torch.equal(copy.deepcopy(frozen)(data.y[:5]), exact[graph["y"][:5]])
    assert torch.equal(torch.vmap(torch.add, (0, None))(exact, x[0]), exact + exact[0])
    x.requires_grad_().view(-1).square().sum().backward()
    assert torch.equal(x.grad, 2 * exact)
    assert torch.equal(torch.autograd.grad(x.sum(), x)[0], torch.ones(500, 6))


@once
@needs_pyg
def test_views_go_through_a_model(data, graph):
    from torch_geometric.nn import GraphSAGE

    model = GraphSAGE(6, 4, 2)
    expected = model(torch.from_numpy(graph["x"]), torch.from_numpy(graph["edge_index"]))
    for each in (model, torch.compile(model, backend="eager", fullgraph=True)):
        out = each(data.x.to("cpu"), data.edge_index[:])
        assert type(out) is torch.Tensor
        torch.testing.assert_close(out, expected)
