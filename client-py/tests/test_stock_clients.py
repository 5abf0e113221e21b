"""The server, to clients that know nothing of hopfeed."""

import json
import struct

import hopfeed
import numpy as np
import pyarrow as pa
import pyarrow.flight as flight
import pytest
from support import contents


def tensor(table, name):
    shape = json.loads(table.schema.field(name).metadata[b"shape"])
    return table[name].combine_chunks().flatten().to_numpy().reshape(shape)


def test_pyarrow_lists_describes_and_reads_an_epoch(server, data, graph):
    client = flight.connect(server.uri)
    [listed] = client.list_flights()
    assert listed.descriptor.path == [b"small"]
    assert np.array_equal(
        tensor(client.do_get(listed.endpoints[0].ticket).read_all(), "x"), graph["x"]
    )
    assert "describe" in [action.type for action in client.list_actions()]

    seeds = {"split": "train_mask", "batch_size": 64, "shuffle": True}
    request = {"sample": {"seeds": seeds, "fanout": [4, 4], "seed": 3}}
    descriptor = flight.FlightDescriptor.for_command(json.dumps(request))
    info = client.get_flight_info(descriptor)
    tables = [client.do_get(endpoint.ticket).read_all() for endpoint in info.endpoints]
    assert client.get_schema(descriptor).schema == info.schema == tables[0].schema
    tables[0].validate(full=True)

    names = ["n_id", "e_id", "edge_index", "x"]
    widen = {"x": np.float32}
    batches = [{n: tensor(t, n).astype(widen.get(n, np.int64)) for n in names} for t in tables]
    loader = hopfeed.NeighborLoader(
        data, [4, 4], data.train_mask, batch_size=64, shuffle=True, seed=3
    )
    assert contents(batches, names) == contents(loader, names)


def test_pyarrow_gets_the_cause_of_a_refusal(server):
    client = flight.connect(server.uri)
    with pytest.raises(pa.ArrowInvalid, match=r"INVALID_ARGUMENT.*request\.proto"):
        client.do_get(flight.Ticket(b"\xff not json"))
    with pytest.raises(pa.ArrowKeyError, match='no node column "z"'):
        client.do_get(flight.Ticket(json.dumps({"read": {"node_column": "z"}})))


def with_arrays(request, *arrays):
    parts = (struct.pack("<Q", each.nbytes) + each.tobytes() for each in arrays)
    return json.dumps(request).encode() + b"\0" + b"".join(parts)


def test_pyarrow_sends_binary_arrays_and_a_column_inside_its_request(server, start, store):
    weights, ids = np.linspace(1, 2, 4000), np.array([0, 5, 9])
    column = {"edge_type": "node/to/node", "dtype": "float64"}
    first, second = flight.connect(server.uri), flight.connect(start(store).uri)
    [supplied] = first.do_action(flight.Action("supply", with_arrays(column, weights)))
    name = json.loads(supplied.body.to_pybytes())["name"]
    sample = {"fanout": [2], "edge_rules": {"node/to/node": {"weight": name}}}
    plain = flight.Ticket(json.dumps({"sample": sample | {"seeds": {"ids": ids.tolist()}}}))
    with pytest.raises(pa.ArrowException, match="ABORTED"):
        second.do_get(plain).read_all()
    request = {"sample": sample | {"seeds": {}}, "supplies": [column]}
    found = second.do_get(flight.Ticket(with_arrays(request, ids, ids[:0], weights))).read_all()
    assert found == first.do_get(plain).read_all()


def test_a_grpc_client_gets_the_code_and_the_reason_of_a_refusal(server):
    grpc = pytest.importorskip("grpc", reason="grpcio is not installed")
    ticket = json.dumps({"graph": "missing", "read": {"node_column": "y"}}).encode()
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        do_get = channel.unary_stream("/arrow.flight.protocol.FlightService/DoGet")
        with pytest.raises(grpc.RpcError) as refusal:
            list(do_get(bytes([10, len(ticket)]) + ticket))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert dict(refusal.value.trailing_metadata())["hopfeed-reason"] == "UNKNOWN_GRAPH"


def test_standard_health(server):
    reason = "grpcio-health-checking is not installed"
    health = pytest.importorskip("grpc_health.v1.health_pb2", reason=reason)
    import grpc
    from grpc_health.v1.health_pb2_grpc import HealthStub

    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        for service in ("", "arrow.flight.protocol.FlightService"):
            answer = HealthStub(channel).Check(health.HealthCheckRequest(service=service))
            assert answer.status == health.HealthCheckResponse.SERVING
        stub = HealthStub(channel)
        assert next(stub.Watch(health.HealthCheckRequest())).status == answer.status
        unknown = health.HealthCheckRequest(service="another")
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            stub.Check(unknown)
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            next(stub.Watch(unknown))
