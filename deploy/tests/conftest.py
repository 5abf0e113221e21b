import secrets

import base_images
import pytest
from containers import docker_compose
from programs import BINARY, attempt, run, tool


@pytest.fixture(scope="session")
def engine():
    if attempt(tool("docker"), "info").returncode != 0:
        pytest.skip("no Docker engine answers")


@pytest.fixture(scope="session")
def light_image(engine):
    return base_images.light()


@pytest.fixture(scope="session")
def build_settings(engine):
    """The variables by which compose.yaml builds the server's image without a registry."""
    bases = {"RUST_IMAGE": base_images.rust(), "RUNTIME_IMAGE": base_images.runtime()}
    return bases | {"HOPFEED_IMAGE": "hopfeed-test"}


@pytest.fixture(scope="session")
def image(build_settings):
    docker_compose("build", env=build_settings, timeout=3600)
    return build_settings["HOPFEED_IMAGE"]


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """A folder with the stores `rings/small` and `rings/large`."""
    folder = tmp_path_factory.mktemp("stores")
    folder.chmod(0o755)
    (folder / "rings").mkdir()
    for name, nodes in (("small", 5), ("large", 50)):
        edges = "".join(f"{node},{(node + 1) % nodes}\n" for node in range(nodes))
        (folder / "edges.csv").write_text(f"src,dst\n{edges}")
        edge_file = f"--edges={folder / 'edges.csv'}"
        run(BINARY, "build", folder / "rings" / name, edge_file, "--partitions=2")
    return folder


@pytest.fixture(scope="session")
def credentials(tmp_path_factory):
    """A folder with `token`, and the .crt and .key of `ca`, of the server (`tls`) and `client`."""
    folder = tmp_path_factory.mktemp("credentials")
    (folder / "token").write_text(f"{secrets.token_hex(16)}\n")
    signed = ("-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE")
    for name, extra in (
        ("ca", ("-addext", "keyUsage=keyCertSign")),
        (
            "tls",
            (*signed, "-addext", "subjectAltName=IP:127.0.0.1,DNS:*.hopfeed-peers.default.svc"),
        ),
        ("client", (*signed, "-addext", "extendedKeyUsage=clientAuth")),
    ):
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
        files = ("-keyout", f"{name}.key", "-out", f"{name}.crt")
        request = (tool("openssl"), "req", "-x509", "-subj", f"/CN={name}")
        run(*request, *key, *files, *extra, cwd=folder)
    return folder
