"""A real Kubernetes control plane on loopback. It has no kubelet, so no pod runs."""

import contextlib
import json
import ssl

from programs import eventually, fetch, free_port, running, tool

CONTROLLERS = (
    "deployment,replicaset,statefulset,garbagecollector,endpointslice,disruption,serviceaccount"
)
# Stands in for the Prometheus Operator's definition. It does not check a ServiceMonitor's `spec`.
SERVICE_MONITORS = {
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


class Cluster:
    def __init__(self, folder, credentials):
        self.port = free_port()
        self._url = f"https://127.0.0.1:{self.port}"
        self._tls = ssl.create_default_context(cafile=credentials / "ca.crt")
        self.token = (credentials / "token").read_text().strip()
        self.kubeconfig = folder / "kubeconfig"
        cluster = {"server": self._url, "certificate-authority": f"{credentials}/ca.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, path, body=None, method=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        return json.loads(
            fetch(self._url + path, self._tls, data=data, headers=headers, method=method)
        )


@contextlib.contextmanager
def control_plane(folder, credentials):
    cluster = Cluster(folder, credentials)
    (folder / "users.csv").write_text(f"{cluster.token},test,test,system:masters\n")
    etcd_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = (
        tool("etcd"),
        *(f"--{kind}-client-urls={etcd_url}" for kind in ("listen", "advertise")),
        *(f"--{kind}-peer-urls={peer_url}" for kind in ("listen", "initial-advertise")),
        f"--initial-cluster=default={peer_url}",
    )
    api_server = (
        tool("kube-apiserver"),
        f"--etcd-servers={etcd_url}",
        *(f"--{kind}-address=127.0.0.1" for kind in ("bind", "advertise")),
        f"--secure-port={cluster.port}",
        f"--tls-cert-file={credentials}/tls.crt",
        f"--tls-private-key-file={credentials}/tls.key",
        "--token-auth-file=users.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={credentials}/tls.crt",
        f"--service-account-signing-key-file={credentials}/tls.key",
        "--service-account-issuer=test",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--endpoint-reconciler-type=none",
    )
    controllers = (
        tool("kube-controller-manager"),
        f"--kubeconfig={cluster.kubeconfig}",
        f"--controllers={CONTROLLERS}",
        *("--leader-elect=false", "--secure-port=0"),
    )
    with running(*etcd, cwd=folder) as store, running(*api_server, cwd=folder) as api:
        eventually(lambda: cluster.call("/api/v1/namespaces/default"), store, api)
        cluster.call("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SERVICE_MONITORS)
        eventually(lambda: cluster.call("/apis/monitoring.coreos.com/v1/servicemonitors"))
        cluster.call("/api/v1/nodes", {"metadata": {"name": "node"}})
        with running(*controllers, cwd=folder):
            yield cluster
