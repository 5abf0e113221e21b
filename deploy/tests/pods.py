"""Does a kubelet's work with Docker, for the pods that the chart renders."""

import contextlib
import shutil

import grpc
from base_images import docker
from containers import container, published
from grpc_health.v1 import health_pb2, health_pb2_grpc


class Pod:
    def __init__(self, name, spec):
        self.name, self._spec = name, spec
        self.ports = {
            port["name"]: published(name, port["containerPort"]) for port in spec["ports"]
        }

    def passes(self, kind):
        probe = self._spec[f"{kind}Probe"]["grpc"]
        with grpc.insecure_channel(published(self.name, probe["port"])) as channel:
            request = health_pb2.HealthCheckRequest(service=probe.get("service", ""))
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=60)
            except grpc.RpcError:
                return False
        return reply.status == reply.SERVING


class Kubelet(contextlib.ExitStack):
    """Every Secret is taken to hold all of `credentials`, and the stores' volume is `stores`."""

    def __init__(self, image, stores, credentials, folder):
        super().__init__()
        self._image, self._stores = image, stores
        self._credentials, self._folder = credentials, folder

    def start(self, pod, *docker_options, index=0):
        """`pod` is a template's `spec`."""
        folder = self._folder / f"pod-{index}"
        sources = {volume["name"]: self._source(volume, folder) for volume in pod["volumes"]}

        def arguments(spec):
            assert spec["securityContext"]["readOnlyRootFilesystem"]
            variables = {each["name"]: each["value"] for each in spec.get("env", [])}
            return (
                "--user={runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
                *("--read-only", "--cap-drop=ALL"),
                *(f"--env={name}={value}" for name, value in variables.items()),
                *(self._mount(sources[mount["name"]], mount) for mount in spec["volumeMounts"]),
                self._image,
                *spec["args"],
            )

        for spec in pod.get("initContainers", []):
            docker("run", "--rm", "--network=none", *arguments(spec))
        (spec,) = pod["containers"]
        return Pod(self.enter_context(container(*docker_options, *arguments(spec))), spec)

    def _source(self, volume, pod_folder):
        if not volume.keys() & {"emptyDir", "projected"}:
            return self._stores
        source = pod_folder / volume["name"]
        source.mkdir(parents=True)
        if "emptyDir" in volume:
            source.chmod(0o777)
        for projection in volume.get("projected", {}).get("sources", []):
            for item in projection["secret"]["items"]:
                shutil.copyfile(self._credentials / item["key"], source / item["path"])
        return source

    def _mount(self, source, mount):
        is_read_only = mount.get("readOnly", False)
        assert is_read_only or (source != self._stores and source.name != "secrets")
        return f"--volume={source}:{mount['mountPath']}:{'ro' if is_read_only else 'rw'}"
