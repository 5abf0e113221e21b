"""The chart, installed by Helm into a real API server and acted on by the real controllers.

The tests say when a pod is ready, as a kubelet would.
"""

import itertools
import urllib.error

import pytest
from charts import VALUES, helm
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
        conditions = [{"type": "Ready", "status": str(ready)}]
        # Nothing connects to this address, which is of a range for documentation.
        status = {"phase": "Running", "podIP": f"192.0.2.{next(NUMBERS)}", "conditions": conditions}
        self.call(f"pods/{pod}/status", {"status": status}, "PATCH")

    def endpoints(self):
        """By pod, whether DNS would give its address."""
        slices = self.call("endpointslices", api="apis/discovery.k8s.io/v1")["items"]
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
    release.wait_for_pods(VALUES[name].get("replicas", 2))
    (service,) = release.call("services")["items"]
    assert service["spec"]["clusterIP"] == "None"
    assert f"://{service['metadata']['name']}.{release.namespace}.svc:8815" in notes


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
