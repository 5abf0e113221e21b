"""Running the server's image."""

import contextlib
import json

import pytest
from base_images import docker
from programs import DEPLOY, attempt, eventually, run, tool

# Docker would pass the name of a container that is down on to the host's resolver.
NO_RESOLVER = "127.0.0.1"


def docker_compose(*arguments, **options):
    program = tool("docker-compose")
    if run(program, "version", "--short").startswith("1."):
        pytest.skip(f"{program} is Compose 1, and compose.yaml needs 2 or newer")
    return run(program, f"--file={DEPLOY / 'compose.yaml'}", *arguments, **options)


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def published(name, port):
    """The address on the host's loopback of a container's port."""
    (binding,) = inspect(name)["NetworkSettings"]["Ports"][f"{port}/tcp"]
    assert binding["HostIp"] == "127.0.0.1"
    return f"127.0.0.1:{binding['HostPort']}"


def logs(name):
    done = attempt("docker", "logs", name)
    return done.stdout + done.stderr


def wait_until_healthy(name):
    def is_healthy():
        state = inspect(name)["State"]
        assert state["Running"], logs(name)
        return state["Health"]["Status"] == "healthy"

    eventually(is_healthy)


@contextlib.contextmanager
def container(*arguments):
    ports = ("--publish=127.0.0.1::8815", "--publish=127.0.0.1::9815")
    name = docker("create", *ports, *arguments)
    try:
        docker("start", name)
        yield name
    finally:
        print(logs(name))
        docker("rm", "--force", "--volumes", name)
