"""The chart, installed by Helm into a real API server and acted on by the real controllers.

The tests say when a pod is ready, as a kubelet would.
"""

import itertools
import re
import urllib.error

import pytest
from charts import STORES, THREE_SHARDS, VALUES, helm
from control_plane import control_plane
from programs import attempt, eventually

NUMBERS = itertools.count(1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, credentials):
    with control_plane(tmp_path_factory.mktemp("cluster"), credentials) as cluster:
        yield cluster


class Release:
    """It has a namespace of its own, which admits only pods of the strictest security standard."""

    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, f"test-{next(NUMBERS)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        cluster.call("/api/v1/namespaces", {"metadata": {"name": self.namespace, "labels": labels}})
        eventually(lambda: self.call("serviceaccounts/default"))

    def call(self, path, *request, api="api/v1"):
        return self.cluster.call(f"/{api}/namespaces/{self.namespace}/{path}", *request)

    def install(self, values):
        where = (f"--kubeconfig={self.cluster.kubeconfig}", f"--namespace={self.namespace}")
        done = helm("upgrade", "--install", *where, "hopfeed", values=values, call=attempt)
        # Unknown fields and deprecations would be warnings.
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def pods(self):
        """The names of those that are not being deleted."""
        found = [pod["metadata"] for pod in self.call("pods")["items"]]
        return {pod["name"] for pod in found if "deletionTimestamp" not in pod}

    def wait_for_pods(self, count):
        return eventually(lambda: len(pods := self.pods()) == count and pods)

    def start(self, pod, ready=True):
        self.call(f"pods/{pod}/binding", {"metadata": {"name": pod}, "target": {"name": "node"}})
        # Nothing connects to this address, which is of a range for documentation.
        status = {"phase": "Running", "podIP": f"192.0.2.{next(NUMBERS)}"}
        self.call(f"pods/{pod}/status", {"status": status}, "PATCH")
        self.set_ready([pod], ready)

    def set_ready(self, pods, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        for pod in pods:
            self.call(f"pods/{pod}/status", {"status": {"conditions": conditions}}, "PATCH")

    def remove(self, pod):
        self.call(f"pods/{pod}", {"gracePeriodSeconds": 0}, "DELETE")

    def image_tags(self):
        """In the order of the pods' names."""
        pods = self.call("pods")["items"]
        return [pod["spec"]["containers"][0]["image"].partition(":")[2] for pod in pods]

    def endpoints(self, service="hopfeed"):
        """By pod, whether DNS would give its address."""
        path = f"endpointslices?labelSelector=kubernetes.io/service-name={service}"
        slices = self.call(path, api="apis/discovery.k8s.io/v1")["items"]
        found = [endpoint for each in slices for endpoint in each["endpoints"] or []]
        return {each["targetRef"]["name"]: each["conditions"]["ready"] for each in found}

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        return self.call(f"pods/{pod}/eviction", eviction)


@pytest.fixture
def release(cluster):
    return Release(cluster)


@pytest.mark.parametrize("name", VALUES)
def test_it_installs_and_its_pods_are_admitted(release, name):
    notes = release.install(VALUES[name])
    shards = VALUES[name].get("sharding", {}).get("shards", 1)
    release.wait_for_pods(VALUES[name].get("replicas", 2) * shards)
    services = release.call("services")["items"]
    (service,) = (each for each in services if not each["spec"].get("publishNotReadyAddresses"))
    assert service["spec"]["clusterIP"] == "None"
    assert f"://{service['metadata']['name']}.{release.namespace}.svc:8815" in notes


def test_an_upgrade_keeps_the_token(release):
    def token():
        return release.call("secrets/hopfeed-generated-token")["data"]["token"]

    assert "Secret hopfeed-generated-token" in release.install({})
    first = token()
    release.install({"stores": STORES, "image": {"tag": "next"}})
    assert token() == first


def test_the_service_names_only_ready_pods(release):
    release.install({})
    ready, starting = release.wait_for_pods(2)
    release.start(ready)
    release.start(starting, ready=False)
    eventually(lambda: release.endpoints() == {ready: True, starting: False})


def test_only_one_pod_can_be_evicted_at_a_time(release):
    release.install({})
    first, second = release.wait_for_pods(2)
    release.start(first)
    release.start(second)
    eventually(lambda: release.evict(first))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        release.evict(second)
    assert "disruption budget" in refusal.value.read().decode()
    eventually(lambda: release.endpoints() == {first: False, second: True})


def test_an_update_keeps_the_capacity(release):
    release.install({"minReadySeconds": 0})
    old = release.wait_for_pods(2)
    for pod in old:
        release.start(pod)
    release.install({"minReadySeconds": 0, "image": {"tag": "next"}})
    started = set(old)
    for _ in old:
        (new,) = eventually(lambda: release.pods() - started)
        assert len(release.pods() & started) == 2
        release.start(new)
        started.add(new)
    eventually(lambda: release.pods() == started - old)


def start_shards(release, values):
    """Returns the replicas of each shard, which are ready."""
    release.install(values)
    replicas = values["replicas"]
    pods = sorted(release.wait_for_pods(replicas * values["sharding"]["shards"]))
    for pod in pods:
        release.start(pod)
    return [pods[first : first + replicas] for first in range(0, len(pods), replicas)]


def test_shards_have_their_peers_names_before_any_is_ready(release):
    release.install(THREE_SHARDS | {"replicas": 2})
    pods = release.wait_for_pods(6)
    for name in pods:
        release.start(name, ready=False)
    eventually(lambda: release.endpoints("hopfeed-peers") == dict.fromkeys(pods, True))
    eventually(lambda: release.endpoints() == dict.fromkeys(pods, False))

    lists, uris = set(), [[], [], []]
    for pod in release.call("pods")["items"]:
        spec = pod["spec"]
        settings = {each["name"]: each["value"] for each in spec["containers"][0]["env"]}
        host = f"{spec['hostname']}.{spec['subdomain']}.{release.namespace}.svc"
        uris[int(settings["HOPFEED_SHARD"])].append(f"grpc://{host}:8815")
        lists.add(settings["HOPFEED_PEERS"])
    assert lists == {",".join(map("|".join, uris))}


def test_evictions_leave_a_replica_of_each_shard(release):
    for first, second in start_shards(release, THREE_SHARDS | {"replicas": 2}):
        eventually(lambda first=first: release.evict(first))
        with pytest.raises(urllib.error.HTTPError) as refusal:
            release.evict(second)
        assert "disruption budget" in refusal.value.read().decode()


def test_a_new_store_replaces_the_whole_group_without_waiting_for_a_pod(release):
    old = [pod for (pod,) in start_shards(release, THREE_SHARDS)]
    release.install(THREE_SHARDS | {"stores": STORES | {"paths": ["rings/next"]}})
    eventually(lambda: len(pods := release.pods()) == 3 and pods.isdisjoint(old))


def test_a_new_image_takes_one_replica_of_each_shard_at_a_time(release):
    values = THREE_SHARDS | {"replicas": 2, "minReadySeconds": 0}
    firsts, seconds = zip(*start_shards(release, values), strict=True)
    release.install(values | {"image": {"tag": "next"}})
    for going, staying in ((seconds, firsts), (firsts, seconds)):
        eventually(lambda staying=staying: release.pods() == set(staying))
        for pod in going:
            release.remove(pod)
        release.wait_for_pods(6)
        for pod in going:
            release.start(pod, ready=False)
        assert len(release.pods()) == 6
        release.set_ready(going, True)
    assert release.image_tags() == ["next"] * 6


def test_on_delete_the_notes_restart_one_replica_of_each_shard_at_a_time(release):
    values = THREE_SHARDS | {"replicas": 2, "sharding": {"shards": 2, "updateStrategy": "OnDelete"}}
    start_shards(release, values | {"image": {"tag": "old"}})
    notes = release.install(values | {"image": {"tag": "next"}})

    def is_noticed():
        shards = release.call("statefulsets", api="apis/apps/v1")["items"]
        return [shard["status"].get("observedGeneration") for shard in shards] == [2, 2]

    eventually(is_noticed)
    assert len(release.pods()) == 4
    first, _ = re.findall(r"kubectl delete pods .* --selector (\S+)", notes)
    release.call(f"pods?labelSelector={first}", {"gracePeriodSeconds": 0}, "DELETE")
    eventually(lambda: release.image_tags() == ["next", "old", "next", "old"])
