"""How a bucket is reached, and what is said when it cannot be: the URL and the cause, no secret."""

import json
import ssl
from pathlib import Path

import hopfeed
import pytest
from bucket_support import (
    ACCESS_KEY,
    EDGES,
    SECRET_KEY,
    Reply,
    error_reply,
    fails,
    once_for_both_backends,
    succeeds,
)
from shard_support import free_ports
from support import cli

pytestmark = once_for_both_backends
TOKEN = "a-session-token-of-the-tests"


@pytest.mark.parametrize("command", ["input", "build", "add", "info", "verify", "serve"])
def test_a_missing_bucket_and_refused_credentials_are_named(bucket, tmp_path, monkeypatch, command):
    (tmp_path / "e.csv").write_text(EDGES)

    def error(url):
        arguments = {
            "input": ["build", tmp_path / "g", f"--edges={url}"],
            "build": ["build", url, f"--edges={tmp_path / 'e.csv'}"],
            "add": ["add", url, "--quantize=x=int8"],
            "serve": ["serve", url, "--listen=127.0.0.1:0", "--http=off"],
        }
        return fails(*arguments.get(command, [command, url]))

    assert '"s3://absent/g": the bucket does not exist' in error("s3://absent/g")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    assert f'"{bucket.url("g")}": the credentials were refused' in error(bucket.url("g"))
    assert not (tmp_path / "g").exists()


def test_an_endpoint_that_is_down_is_named(bucket, monkeypatch):
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    monkeypatch.setenv("AWS_ENDPOINT", endpoint)
    error = fails("info", bucket.url("g"))
    assert f'"{bucket.url("g")}": cannot reach {endpoint}: Connection refused' in error


def test_what_a_server_echoes_is_in_no_message_and_no_log(bucket, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN)
    monkeypatch.setenv("HOPFEED_LOG", "trace")
    replies = [(403, "SignatureDoesNotMatch"), (500, "InternalError")]
    proxy.rule = lambda request: error_reply(*replies.pop(), f"{request.headers} {SECRET_KEY}")
    said = fails("info", bucket.url("g"))
    assert "(HTTP 403 SignatureDoesNotMatch)" in said
    assert not any(secret in said for secret in (TOKEN, ACCESS_KEY, SECRET_KEY, "Signature="))


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"AWS_ENDPOINT": "http://me:hunter2@127.0.0.1:{port}"}, "the endpoint has a user"),
        ({"AWS_ENDPOINT": "http://127.0.0.1:{port}/?sig=hunter2"}, "the endpoint has a user"),
        ({"AWS_ENDPOINT": "127.0.0.1:{port}"}, "the endpoint is no URL"),
        ({"AWS_ALLOW_HTTP": "false"}, "set AWS_ALLOW_HTTP=true"),
        ({"AWS_SESSION_TOKEN": "hunter2\n"}, "AWS_SESSION_TOKEN holds a line break"),
        ({"AWS_TIMEOUT": "soon"}, "the AWS_* variables cannot be used"),
    ],
)
def test_bad_settings_are_named(bucket, monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(port=bucket.s3.port))
    error = fails("info", bucket.url("g"))
    assert complaint in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter2@graphs/e.csv",
        "s3://me:hunter2/hunter2@graphs/e.csv",
        "s3://graphs/e.csv?X-Amz-Signature=hunter2",
        "s3://me:/hunter2/more@graphs/e.csv",
        "https://127.0.0.1/e.csv?sv=1&sig=hunter2",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_shown(bucket, tmp_path, monkeypatch, url):
    (tmp_path / "broken.toml").write_text(f'[nodes.n]\nfiel = "{url}"')
    store, edges = tmp_path / "g", f"--edges={bucket.put('e.csv', EDGES)}"
    monkeypatch.setenv("HOPFEED_STORES", url)
    for arguments in (
        ["build", store, f"--edges={url}"],
        ["build", store, f"--spec={url}"],
        ["build", store, f"--spec={tmp_path / 'broken.toml'}"],
        ["build", store, edges, f"--node-column=x={url}"],
        ["build", store, edges, f"--split={url}"],
        ["build", url, edges],
        ["info", url],
        ["verify", url],
        ["migrate", url],
        ["serve"],
    ):
        error = fails(*arguments)
        # `info` takes an https URL for a server's, and does not repeat it.
        assert "***" in error or "127.0.0.1" not in error, arguments
        assert "hunter2" not in error
    misused = cli("build", store, edges, url)
    assert (misused.returncode, "***" in misused.stderr) == (2, True)
    with pytest.raises(hopfeed.ArgumentError, match=r"is no \.toml spec") as refused:
        hopfeed.build(url, store)
    assert "hunter2" not in misused.stderr + str(refused.value)


def test_commands_for_folders_refuse_a_url(bucket, tmp_path, store):
    url, shard = bucket.url("g"), ("--shard=0", "--shards=1")
    assert "only a folder can be migrated" in fails("migrate", url)
    assert "works on folders" in fails("shard", url, *shard)
    assert "works on folders" in fails("shard", store, *shard, f"--to={url}")
    assert "download it first" in fails("build", tmp_path / "g", f"--from={url}")
    assert "the cache is a folder" in fails("verify", url, f"--cache-dir={url}")


def test_tls_trusts_the_systems_authorities(bucket, proxy, store, pki, monkeypatch):
    url = bucket.put_folder("small", store)
    proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    proxy.tls.load_cert_chain(pki / "by_address.crt", pki / "by_address.key")
    monkeypatch.setenv("AWS_ENDPOINT", f"https://127.0.0.1:{proxy.server_port}")
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "ca.crt"))
    assert "is whole" in succeeds("verify", url)
    with hopfeed.open(url) as data:
        assert data.num_nodes == 500


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_take_their_own_variables(bucket, proxy, store, monkeypatch, scheme):
    """The proxy answers one request by itself, so this is no test against either cloud."""
    endpoint = f"http://127.0.0.1:{proxy.server_port}"
    account = dict.fromkeys(("private_key", "private_key_id", "client_email"), "")
    variables = {
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_ALLOW_HTTP": "true",
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account | {"disable_oauth": True}),
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_ALLOW_HTTP": "true",
        "AZURE_STORAGE_ACCOUNT_NAME": "tests",
        "AZURE_STORAGE_SAS_KEY": "sv=1&sig=hunter2",
        "HOPFEED_LOG": "trace",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url, headers = f"{scheme}://graphs/a/small", {"etag": '"1"'}
    headers["last-modified"] = "Thu, 01 Jan 1970 00:00:00 GMT"
    replies = {"/graphs/a/small/manifest.json": (store / "manifest.json").read_bytes()}
    proxy.rule = lambda request: Reply(200, replies[request.key], headers)
    assert succeeds("info", url) == succeeds("info", store)
    proxy.rule = lambda request: error_reply(403, "AuthenticationFailed", request.path)
    said = fails("info", url)
    assert f'"{url}": the credentials were refused' in said
    assert "hunter2" not in said


def test_a_url_that_pathlib_has_changed_shows_no_secret(bucket, tmp_path):
    with pytest.raises(hopfeed.ArgumentError, match=r"s3:/\*\*\*@graphs"):
        hopfeed.build(Path("s3://me:hunter2@graphs/e.csv"), tmp_path / "g")


def test_a_google_key_in_place_of_its_path_is_not_shown(bucket, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", '{"private_key": "hunter2"}')
    for name in ("GOOGLE_BASE_URL", "GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, "127.0.0.1:1")
    error = fails("info", "gs://graphs/g")
    assert "GOOGLE_APPLICATION_CREDENTIALS names no file" in error
    assert "hunter2" not in error


def test_a_wrong_region_and_an_expired_token_are_named(bucket, proxy, tmp_path):
    command = ("build", tmp_path / "g", f"--edges={bucket.put('e.csv', EDGES)}")
    proxy.rule = lambda request: error_reply(301, "PermanentRedirect")
    assert "set AWS_REGION" in fails(*command)
    proxy.rule = lambda request: error_reply(400, "ExpiredToken")
    assert "credentials were refused" in fails(*command)
