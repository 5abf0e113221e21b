"""What the chart renders, and that its pod, run as a container, serves."""

import contextlib
import json
import re
import shutil

import grpc
import hopfeed
import pytest
from charts import CHART, STORES, VALUES, helm, rendered
from containers import container, published, wait_until_healthy
from grpc_health.v1 import health_pb2, health_pb2_grpc
from programs import BINARY, attempt, fetch, run


@pytest.mark.parametrize("name", VALUES)
def test_it_passes_lint(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=VALUES[name])


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"stores": {"paths": ["a"]}}, "set both stores.volume and stores.paths"),
        ({"stores": {"volume": STORES["volume"]}}, "set both stores.volume and stores.paths"),
        ({"stores": STORES | {"paths": ["a:b"]}}, "stores.paths"),
        ({"clientCA": {"secret": "authority"}}, "set tls.secret"),
        (VALUES["secured"] | {"metrics": {"serviceMonitor": {"enabled": True}}}, "keySecret"),
        ({"token": {"value": "a secret"}}, "value"),
        ({"server": {"max_calls": 3}}, "max_calls"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"maxSurge": 0}, "maxSurge"),
        ({"drainSeconds": 0}, "drainSeconds"),
    ],
)
def test_bad_values_are_refused(values, complaint):
    done = helm("template", "hopfeed", values=values, call=attempt)
    assert done.returncode != 0
    assert re.search(complaint, done.stderr)


def test_every_flag_of_the_server_has_a_value():
    names = set()
    for values in VALUES.values():
        pod = rendered(values)["Deployment"]["spec"]["template"]["spec"]
        names |= {variable["name"] for variable in pod["containers"][0]["env"]}
    known = set(re.findall(r"env: (HOPFEED_\w+)", run(BINARY, "serve", "--help")))
    assert names - {"HOPFEED_LOG"} == known - {"HOPFEED_STOP_WITH_STDIN"}
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"]["server"]["properties"].keys() == VALUES["tuned"]["server"].keys()


def test_the_service_monitor_finds_the_port_and_has_the_credentials():
    objects = rendered(VALUES["secured"])
    service, monitor = objects["Service"], objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    (endpoint,) = monitor["endpoints"]
    assert {port["name"]: port["port"] for port in service["spec"]["ports"]}[
        endpoint["port"]
    ] == 9815
    assert endpoint["authorization"] == {"credentials": {"name": "tokens", "key": "token"}}
    assert endpoint["scheme"] == "https"
    assert endpoint["tlsConfig"].keys() == {"serverName", "ca", "cert", "keySecret"}


@pytest.fixture
def start_pod(image, stores, credentials, tmp_path):
    """Does a kubelet's work with Docker. Every Secret is taken to hold all of `credentials`."""

    def mount_option(volume, mount):
        if "emptyDir" in volume:
            return f"--tmpfs={mount['mountPath']}"
        source = stores
        if "projected" in volume:
            source = tmp_path / volume["name"]
            source.mkdir()
            for projection in volume["projected"]["sources"]:
                for item in projection["secret"]["items"]:
                    shutil.copyfile(credentials / item["key"], source / item["path"])
        assert mount["readOnly"]
        return f"--volume={source}:{mount['mountPath']}:ro"

    def start_pod(values):
        pod = rendered(values)["Deployment"]["spec"]["template"]["spec"]
        (spec,) = pod["containers"]
        assert spec["securityContext"]["readOnlyRootFilesystem"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        options = (
            "--user={runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
            *("--read-only", "--cap-drop=ALL"),
            *("--env={name}={value}".format(**variable) for variable in spec["env"]),
            *(mount_option(volumes[mount["name"]], mount) for mount in spec["volumeMounts"]),
        )
        name = started.enter_context(container(*options, image, *spec["args"]))
        wait_until_healthy(name)
        for probe in (
            spec[f"{kind}Probe"]["grpc"] for kind in ("startup", "readiness", "liveness")
        ):
            with grpc.insecure_channel(published(name, probe["port"])) as channel:
                request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=60)
                assert reply.status == reply.SERVING
        return {port["name"]: published(name, port["containerPort"]) for port in spec["ports"]}

    with contextlib.ExitStack() as started:
        yield start_pod


def test_the_default_pod_serves_the_demo(start_pod):
    with hopfeed.connect(f"grpc://{start_pod({})['grpc']}", format="numpy") as data:
        assert data.num_nodes == 20_000


def test_the_settings_reach_the_server(start_pod):
    ports = start_pod(VALUES["tuned"])
    metrics = fetch(f"http://{ports['metrics']}/metrics").splitlines()
    assert {"hopfeed_threads 3", f"hopfeed_memory_limit_bytes {2**30}"} <= set(metrics)
    for graph, nodes in (("small", 5), ("large", 50)):
        with hopfeed.connect(f"grpc://{ports['grpc']}", graph, format="numpy") as data:
            assert data.num_nodes == nodes
            with hopfeed.History(data, "hidden", 2):
                metrics = fetch(f"http://{ports['metrics']}/metrics").splitlines()
                assert f"hopfeed_scratch_bytes {16 * nodes}" in metrics


def test_the_secured_pod_wants_a_token_and_a_certificate(start_pod, credentials):
    uri = f"grpc+tls://{start_pod(VALUES['secured'])['grpc']}"
    token = ("--token-file=token",)
    certificate = ("--client-cert=client.crt", "--client-key=client.key")

    def info(*flags):
        return attempt(BINARY, "info", uri, "--tls-ca=ca.crt", *flags, cwd=credentials)

    assert "large" in info(*token, *certificate).stdout
    assert "token" in info(*certificate).stderr
    assert "certificate" in info(*token).stderr
