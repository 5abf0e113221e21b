"""The server, to clients that know nothing of hopfeed."""

import json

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
