"""What the chart renders, and that its pod, run as a container, serves."""

import base64
import json
import re

import hopfeed
import pytest
from charts import CHART, CLAIM, STORES, THREE_SHARDS, URLS, VALUES, all_of, helm, pod_of, rendered
from containers import wait_until_healthy
from pods import Kubelet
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
        ({"bucket": {"urls": ["s3://me:secret@graphs/a"]}}, "bucket.urls"),
        ({"bucket": {"secret": "keys"}}, "set bucket.urls"),
        ({"bucket": {"urls": URLS, "cacheClaim": CLAIM}}, "cacheClaim is for shards"),
        (
            {"bucket": {"urls": URLS}, "sharding": {"shards": 3, "copy": {"enabled": True}}},
            "a shard downloads its own files",
        ),
        ({"clientCA": {"secret": "authority"}}, "set tls.secret"),
        (VALUES["secured"] | {"metrics": {"serviceMonitor": {"enabled": True}}}, "keySecret"),
        ({"token": {"value": "a secret"}}, "value"),
        ({"allowAnonymous": True, "token": {"secret": "tokens"}}, "contradicts"),
        ({"server": {"max_calls": 3}}, "max_calls"),
        ({"replicaCount": 3}, "replicaCount"),
        ({"maxSurge": 0}, "maxSurge"),
        ({"drainSeconds": 0}, "drainSeconds"),
        ({"sharding": {"shards": 3}}, "the demo graph cannot be sharded"),
        ({"stores": STORES, "sharding": {"copy": {"enabled": True}}}, "set sharding.shards"),
        (VALUES["sharded"] | {"tls": {}, "clientCA": {}}, "peerCA.secret needs"),
        (
            {"stores": STORES, "sharding": {"shards": 3, "copy": {"volumeClaim": CLAIM}}},
            "set sharding.copy.enabled",
        ),
    ],
)
def test_bad_values_are_refused(values, complaint):
    done = helm("template", "hopfeed", values=values, call=attempt)
    assert done.returncode != 0
    assert re.search(complaint, done.stderr)


def test_every_flag_of_the_server_has_a_value():
    names = set()
    for values in VALUES.values():
        names |= {variable["name"] for variable in pod_of(values)["containers"][0]["env"]}
    known = set(re.findall(r"env: (HOPFEED_\w+)", run(BINARY, "serve", "--help")))
    assert names - {"HOPFEED_LOG", "TMPDIR"} == known - {"HOPFEED_STOP_WITH_STDIN"}
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["properties"]["server"]["properties"].keys() == VALUES["tuned"]["server"].keys()


def test_pods_serve_from_a_bucket_with_no_shared_volume():
    plain, shard = (
        pod_of(VALUES["bucket"]),
        rendered(VALUES["bucket-shards"])["StatefulSet"]["spec"],
    )
    for pod, claims in ((plain, []), (shard["template"]["spec"], shard["volumeClaimTemplates"])):
        [server] = pod["containers"]
        variables = {each["name"]: each["value"] for each in server["env"]}
        assert variables["HOPFEED_STORES"] == ":".join(URLS)
        assert "HOPFEED_DEMO" not in variables
        mounts = {each["name"]: each["mountPath"] for each in server["volumeMounts"]}
        assert mounts["cache"] == variables["HOPFEED_CACHE_DIR"]
        volumes = [each["name"] for each in pod["volumes"] + [of["metadata"] for of in claims]]
        assert sorted(volumes) == sorted(mounts) == ["cache", "scratch", "secrets"]
        # Only these restart a pod, and they pass while it downloads.
        probes = (server["startupProbe"], server["livenessProbe"])
        assert {probe["grpc"]["service"] for probe in probes} == {"liveness"}
    assert plain["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]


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


@pytest.mark.parametrize("values", [{}, {"stores": STORES, "token": {"key": "k"}}, THREE_SHARDS])
def test_it_makes_a_random_token_that_the_pods_and_the_monitor_use(values):
    objects = rendered(values | {"metrics": {"serviceMonitor": {"enabled": True}}})
    name, [(key, token)] = objects["Secret"]["metadata"]["name"], objects["Secret"]["data"].items()
    assert re.fullmatch(rb"\w{48}", base64.b64decode(token))
    assert rendered(values)["Secret"]["data"][key] != token
    pod = pod_of(values)
    [source] = pod["volumes"][-1]["projected"]["sources"]
    assert source["secret"] == {"name": name, "items": [{"key": key, "path": "token"}]}
    variable = {"name": "HOPFEED_TOKEN_FILE", "value": "/etc/hopfeed/token"}
    assert variable in pod["containers"][0]["env"]
    [endpoint] = objects["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"] == {"credentials": {"name": name, "key": key}}


@pytest.mark.parametrize(
    "values",
    [
        {"token": {"secret": "tokens"}},
        {"tls": {"secret": "certificate"}, "clientCA": {"secret": "authority"}},
        {"allowAnonymous": True},
    ],
)
def test_it_makes_no_token_where_the_user_has_chosen(values):
    assert "generated-token" not in helm("template", "hopfeed", values=values)


@pytest.mark.parametrize(
    ("values", "grpc", "metrics"),
    [(THREE_SHARDS, "grpc", "http"), (VALUES["sharded"], "tls", "https")],
)
def test_the_services_say_whether_their_ports_have_tls(values, grpc, metrics):
    services = [each["spec"] for each in all_of("Service", values)]
    found = [(port["port"], port["appProtocol"]) for each in services for port in each["ports"]]
    assert sorted(found) == [(8815, grpc), (8815, grpc), (9815, metrics)]


EPHEMERAL = {"scratchVolume": {"ephemeral": {"volumeClaimTemplate": {"spec": CLAIM}}}}


@pytest.mark.parametrize(
    ("values", "group"),
    [
        ({}, None),
        (VALUES["placed"], None),
        (VALUES["claimed"], 65532),
        ({"bucket": {"urls": URLS}}, None),
        (VALUES["bucket"], 65532),
        (VALUES["bucket-shards"], 65532),
        (EPHEMERAL, 65532),
        (THREE_SHARDS | EPHEMERAL | {"podSecurityContext": {"fsGroup": 7}}, 7),
    ],
)
def test_a_volume_that_would_belong_to_root_is_given_to_the_pods_group(values, group):
    context = pod_of(values)["securityContext"]
    assert (context.get("fsGroup"), context["runAsUser"]) == (group, 65532)


def test_a_group_is_kept_in_a_zone_and_a_shards_replicas_on_different_nodes():
    own = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    shard = rendered(VALUES["sharded"] | {"affinity": own})["StatefulSet"]["spec"]
    pod, labels = shard["template"]["spec"], shard["selector"]["matchLabels"]
    assert pod["affinity"].items() >= own.items()
    group = {name: value for name, value in labels.items() if name != "hopfeed/shard"}
    for kind, key, among in (
        ("podAffinity", "topology.kubernetes.io/zone", group),
        ("podAntiAffinity", "kubernetes.io/hostname", labels),
    ):
        (wish,) = pod["affinity"][kind]["preferredDuringSchedulingIgnoredDuringExecution"]
        term = {"topologyKey": key, "labelSelector": {"matchLabels": among}}
        assert wish["podAffinityTerm"] == term
    (spread,) = pod["topologySpreadConstraints"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"


@pytest.mark.parametrize(
    ("replicas", "given", "allowed"), [(1, 1, 1), (2, 3, 1), (3, "100%", 2), (5, "30%", 2)]
)
def test_each_shards_disruption_budget_leaves_it_a_replica(replicas, given, allowed):
    values = THREE_SHARDS | {"replicas": replicas, "disruptionBudget": {"maxUnavailable": given}}
    budgets = [each["spec"] for each in all_of("PodDisruptionBudget", values)]
    assert [budget["maxUnavailable"] for budget in budgets] == [allowed] * 3


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        ({"stores": STORES | {"paths": ["rings/other"]}}, True),
        ({"bucket": {"urls": URLS}}, True),
        ({"sharding": {"shards": 4}}, True),
        ({"sharding": {"shards": 3, "copy": {"enabled": True}}}, True),
        ({"token": {"secret": "tokens"}}, True),
        ({"allowAnonymous": True}, True),
        ({"tls": {"secret": "certificate"}}, True),
        ({"sharding": {"shards": 3, "topology": "whole", "hotRows": "1Gi"}}, False),
        ({"image": {"tag": "next"}, "server": {"threads": 2}}, False),
        ({"replicas": 3}, False),
    ],
)
def test_a_group_gets_new_names_only_if_its_old_shards_would_refuse_the_new(change, is_new):
    old, new = (all_of("StatefulSet", THREE_SHARDS | each)[0]["metadata"] for each in ({}, change))
    assert (old["name"] != new["name"]) == is_new


def test_shards_need_a_kubernetes_that_labels_pods_with_their_index():
    done = helm("template", "--kube-version=1.27.9", "hopfeed", values=THREE_SHARDS, call=attempt)
    assert "shards need Kubernetes 1.28" in done.stderr


@pytest.fixture
def start_pod(image, stores, credentials, tmp_path):
    def start_pod(values):
        pod = kubelet.start(pod_of(values))
        wait_until_healthy(pod.name)
        assert all(map(pod.passes, ("startup", "readiness", "liveness")))
        return pod.ports

    with Kubelet(image, stores, credentials, tmp_path) as kubelet:
        yield start_pod


def test_the_default_pod_serves_the_demo_for_its_token(start_pod, credentials):
    uri = f"grpc://{start_pod({})['grpc']}"
    with pytest.raises(hopfeed.AccessError):
        hopfeed.connect(uri)
    with hopfeed.connect(uri, token=credentials / "token", format="numpy") as data:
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
