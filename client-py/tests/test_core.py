"""The edge between Python and the core: its stubs, the types of requests, and panics."""

import ast
import re
import typing

import hopfeed
import numpy as np
import pytest
from hopfeed import _core
from hopfeed._batches.row_cache import Cacheable
from hopfeed._transport import messages
from support import ROOT, check_batch


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stubs_name_all_that_the_core_has():
    body = ast.parse((ROOT / "client-py/src/hopfeed/_core.pyi").read_text()).body
    constants = {each.target.id for each in body if isinstance(each, ast.AnnAssign)}
    named = {each.name: each for each in body if isinstance(each, ast.ClassDef | ast.FunctionDef)}
    assert public(constants | named.keys()) == public(dir(_core))
    for name, stub in named.items():
        if isinstance(stub, ast.ClassDef):
            members = (each for each in stub.body if isinstance(each, ast.FunctionDef))
            assert public(each.name for each in members) == public(dir(getattr(_core, name)))


def test_the_types_of_requests_follow_the_protocol():
    text = re.sub(r"//.*", "", (ROOT / "proto/hopfeed/v1/request.proto").read_text())
    bodies = re.findall(r"^(?:message|enum) (\w+) \{(.*?)^\}", text, re.M | re.S)
    known = {name: set(re.findall(r"(\w+) = \d+;", body)) for name, body in bodies}
    types = {name: each for name, each in vars(messages).items() if typing.is_typeddict(each)}
    assert "SampleRequest" in types
    for name, each in types.items():
        assert each.__annotations__.keys() <= known[name], name
    for name in ("Splits", "Exclude", "Layout", "Method", "Reduction"):
        assert set(typing.get_args(getattr(messages, name))) == known[name]


def test_a_field_that_the_protocol_lacks_is_refused():
    with pytest.raises(hopfeed.ArgumentError, match="fan_out"):
        _core.Request({"sample": {"fan_out": [5]}})


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("backend", ["connect", "open"])
def test_a_panic_is_an_exception_and_the_view_goes_on(backend, on_demand, server, store, graph):
    place = server.uri if backend == "connect" else store
    with getattr(hopfeed, backend)(place, format="numpy") as data:
        # This cache claims every row and holds none, so the join reads past its end.
        nothing = _core.Exported.zeroed(0)
        field = Cacheable(data._values["x"], None, None).field(10)
        route = _core.Route(caches=[_core.RowCache(field, [], None, 500, (nothing, nothing))])
        sample = {"seeds": {"ids": np.arange(1, 9)}, "node_columns": {}}
        call = data._graph.connection.client.get(
            _core.Request({"sample": sample}), route, _core.CallOptions(), on_demand=on_demand
        )
        assert call.wait(60)
        with pytest.raises(hopfeed.ServerError):
            call.result()
        check_batch(graph, hopfeed.NeighborLoader(data, [3]).sample([1, 2]))
