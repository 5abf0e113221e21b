"""The server as Prometheus, the dashboard's queries and grpcurl see it."""

import contextlib
import json
import math
import re

import hopfeed
import pytest
import yaml
from programs import (
    DEPLOY,
    ask_prometheus,
    attempt,
    eventually,
    fetch,
    free_port,
    run,
    running,
    serving,
    tool,
)

DASHBOARD = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
QUERIES = [
    pytest.param(target["expr"], id=f"{panel['title']} {target['refId']}")
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
]
BATCHES = 12


@contextlib.contextmanager
def scraping(folder, target, **jobs):
    """Yields the address of a Prometheus with a job for each of the settings in `jobs`."""
    common = {"static_configs": [{"targets": [target]}], "scrape_interval": "1s"}
    config = {"scrape_configs": [{"job_name": job} | common | jobs[job] for job in jobs]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ("--config.file=config.yaml", f"--web.listen-address={address}")
    with running(tool("prometheus"), *flags, cwd=folder) as process:
        eventually(lambda: len(ask_prometheus(address, "up")) == len(jobs), process)
        yield address


def take_batches(address, **options):
    """Returns how many nodes they had."""
    with hopfeed.connect(f"grpc://{address}", format="numpy", **options) as data:
        loader = hopfeed.NeighborLoader(data, [5, 5], list(range(BATCHES * 8)), batch_size=8)
        return sum(len(batch.n_id) for batch in loader)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has scraped a server before and after some batches."""
    folder = tmp_path_factory.mktemp("prometheus")
    with serving() as (grpc, http), scraping(folder, http, hopfeed={}) as address:
        eventually(lambda: ask_prometheus(address, "hopfeed_batches_total == 0"))
        nodes = take_batches(grpc)
        counted = f"hopfeed_batches_total == {BATCHES} and hopfeed_nodes_total == {nodes}"
        eventually(lambda: ask_prometheus(address, counted))
        yield address


def as_grafana_sends(query):
    for variable in DASHBOARD["templating"]["list"]:
        if "allValue" in variable:
            query = query.replace(f"${variable['name']}", variable["allValue"])
    return query.replace("$__rate_interval", "10m")


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_of_the_dashboard_has_data(prometheus, query):
    values = [value for _, value in ask_prometheus(prometheus, as_grafana_sends(query))]
    assert values
    assert all(map(math.isfinite, values))
    if re.search("batch|nodes|edges|sent|stage|hopfeed_calls_total|serving|limit", query):
        assert max(values) > 0


def test_the_legends_and_variables_name_labels_that_exist(prometheus):
    wanted = [
        (target["expr"], label)
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
        for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
    ]
    for variable in DASHBOARD["templating"]["list"]:
        wanted += re.findall(r"label_values\((.+), (\w+)\)", variable["query"])
    for query, label in wanted:
        assert label in ask_prometheus(prometheus, as_grafana_sends(query))[0][0], query


def test_the_dashboard_shows_every_metric(prometheus):
    names = json.loads(fetch(f"http://{prometheus}/api/v1/label/__name__/values"))["data"]
    scraped = {name for name in names if re.fullmatch(r"hopfeed_\w+(?<!_sum)(?<!_count)", name)}
    assert scraped == set(re.findall(r"hopfeed_\w+", json.dumps(DASHBOARD)))


def test_prometheus_needs_what_the_server_asks_for(credentials, tmp_path):
    token = {"authorization": {"credentials_file": f"{credentials}/token"}}
    trust = {"ca_file": f"{credentials}/ca.crt"}
    identity = {"cert_file": f"{credentials}/client.crt", "key_file": f"{credentials}/client.key"}
    complete = token | {"scheme": "https", "tls_config": trust | identity}
    jobs = {
        "complete": complete,
        "plaintext": token,
        "no certificate": complete | {"tls_config": trust},
        "wrong token": complete | {"authorization": {"credentials": "wrong"}},
    }
    files = {"token-file": "token", "tls-cert": "tls.crt", "tls-key": "tls.key"}
    flags = [f"--{flag}={credentials / name}" for flag, name in files.items()]
    with (
        serving(*flags, f"--tls-client-ca={credentials}/ca.crt") as (_, http),
        scraping(tmp_path, http, **jobs) as address,
    ):
        served = eventually(lambda: ask_prometheus(address, "hopfeed_serving == 1"))
        assert [labels["job"] for labels, _ in served] == ["complete"]


def test_grpcurl_finds_health_and_metrics_by_reflection(credentials):
    token = (credentials / "token").read_text().strip()
    anonymous = (tool("grpcurl"), "-plaintext", "-emit-defaults")
    grpcurl = (*anonymous, "-H", f"authorization: Bearer {token}")
    with serving(f"--token-file={credentials}/token") as (address, _):
        services = {
            "arrow.flight.protocol.FlightService",
            "grpc.health.v1.Health",
            "hopfeed.v1.Admin",
        }
        assert set(run(*grpcurl, address, "list").split()) >= services
        for service in services:
            assert "rpc " in run(*grpcurl, address, "describe", service)
        health = run(*grpcurl, address, "grpc.health.v1.Health/Check")
        assert json.loads(health) == {"status": "SERVING"}

        nodes = take_batches(address, token=token)

        def totals():
            samples = json.loads(run(*grpcurl, address, "hopfeed.v1.Admin/Metrics"))["samples"]
            demo = {each["name"]: each["value"] for each in samples if each["labels"].get("graph")}
            return demo["hopfeed_batches_total"], demo["hopfeed_nodes_total"]

        eventually(lambda: totals() == (BATCHES, nodes))
        assert "Unauthenticated" in attempt(*anonymous, address, "list").stderr
