"""Kubeconfigs as kubectl reads them, and credentials that change under a running process."""

import asyncio
import base64
import json
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest

from aliquot.kube import credentials as credentials_module
from aliquot.kube.credentials import Credentials, Target
from aliquot.model.errors import InputError
from aliquot.sandbox.keys import write_loopback_certificate
from tests.support.builders.kubeconfig import write_kubeconfig


def test_a_certificate_that_is_renewed_in_place_is_taken_up(tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    write_loopback_certificate(certificate, key)
    user = {"client-certificate": str(certificate), "client-key": str(key)}
    credentials = found(write_kubeconfig(tmp_path, {"user": user}, **{"certificate-authority": str(certificate)}))
    first = credentials.tls
    reloaded(credentials)
    assert credentials.tls is first  # so that its connections are kept
    write_loopback_certificate(certificate, key)
    reloaded(credentials)
    assert credentials.tls.get_ca_certs() != first.get_ca_certs()


def found(paths):
    return asyncio.run(Credentials.find(Target(paths)))


def test_a_plugin_is_found_from_its_kubeconfig(tmp_path):
    version = "client.authentication.k8s.io/v1"
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": "t"}})
    (tmp_path / "plugin").write_text(f"#!/bin/sh\necho '{reply}'\n")
    (tmp_path / "plugin").chmod(0o755)
    for plugin in (
        {"command": "./plugin"},
        {"command": str(tmp_path / "plugin")},
        {"command": "echo", "args": [reply]},
    ):
        user = {"user": {"exec": {"apiVersion": version, **plugin}}}
        assert found(write_kubeconfig(tmp_path, user)).authorization == "Bearer t"


def test_an_empty_file_or_field_is_an_absent_one(tmp_path):
    write_loopback_certificate(tmp_path / "ca.crt", tmp_path / "ca.key")
    (tmp_path / "empty").touch()
    (tmp_path / "token").write_text("t")
    user = {"user": {"token": "", "tokenFile": "token", "exec": None}}
    path = write_kubeconfig(tmp_path, user, **{"certificate-authority": "ca.crt", "certificate-authority-data": ""})
    credentials = found(f"{tmp_path / 'empty'}:{path}")
    assert (credentials.authorization, len(credentials.tls.get_ca_certs())) == ("Bearer t", 1)
    with pytest.raises(InputError, match="it is empty"):
        found(str(tmp_path / "empty"))


def test_an_error_does_not_quote_a_users_secrets(tmp_path):
    with pytest.raises(
        InputError, match=r"missing required field `name` - at `\$.users\[0\].user.auth-provider`"
    ) as caught:
        found(write_kubeconfig(tmp_path, {"user": {"token": "s3cret", "auth-provider": {"name": None}}}))
    assert "s3cret" not in str(caught.value)


def test_a_syntax_error_names_its_line_and_does_not_quote_it(tmp_path):
    (tmp_path / "config").write_text("users:\n- user:\n    token: s3cret: x\n")
    with pytest.raises(InputError, match="config: line 3: mapping values") as caught:
        found(str(tmp_path / "config"))
    assert "s3cret" not in str(caught.value)


def test_the_first_file_that_sets_a_name_wins(tmp_path):
    (tmp_path / "first").write_text("current-context: d\nusers: [{name: u, user: {token: first}}]", "utf-16")
    second = write_kubeconfig(tmp_path, {"user": {"token": "second"}})
    (tmp_path / "third").write_text("contexts: [{name: d, context: {cluster: c, user: u}}]\ncurrent-context: none")
    assert found(f"{tmp_path / 'first'}:{second}:{tmp_path / 'third'}").authorization == "Bearer first"


def reloaded(credentials):
    credentials.expire()
    asyncio.run(credentials.refresh())
    return credentials.authorization


@pytest.mark.parametrize(("host", "server"), [("127.0.0.1", "https://127.0.0.1:1"), ("::1", "https://[::1]:1")])
def test_a_pod_uses_its_service_account_and_follows_its_token(tmp_path, monkeypatch, host, server):
    monkeypatch.setattr(credentials_module, "_SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    for name, value in {"HOME": str(tmp_path), "KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    write_loopback_certificate(tmp_path / "ca.crt", tmp_path / "ca.key")
    (tmp_path / "token").write_text("old\n")
    credentials = found(None)
    assert (credentials.server, credentials.authorization) == (server, "Bearer old")
    assert len(credentials.tls.get_ca_certs()) == 1
    (tmp_path / "token").write_text("new")
    assert reloaded(credentials) == "Bearer new"


def plugin_user(script, **env):
    variables = [{"name": name, "value": value} for name, value in env.items()]
    return {"user": {"exec": {"apiVersion": "v1", "command": "sh", "args": ["-c", script], "env": variables}}}


def printing(**status):
    return plugin_user('printf %s "$REPLY"', REPLY=json.dumps({"apiVersion": "v1", "status": status}))


@pytest.mark.parametrize(("expiry", "runs"), [("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2), (None, 2)])
def test_a_plugin_runs_again_unless_its_token_is_known_to_last(tmp_path, expiry, runs):
    reply = json.dumps({"apiVersion": "v1", "status": {"token": "t", "expirationTimestamp": expiry}})
    user = plugin_user('echo "$KUBERNETES_EXEC_INFO" >> "$LOG"; echo "$REPLY"', LOG=f"{tmp_path}/log", REPLY=reply)
    assert reloaded(found(write_kubeconfig(tmp_path, user))) == "Bearer t"
    requests = (tmp_path / "log").read_text().splitlines()
    assert [json.loads(request)["kind"] for request in requests] == ["ExecCredential"] * runs


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (plugin_user("echo log in first >&2; exit 3"), "sh exited with 3: log in first"),
        (plugin_user("echo hello"), "sh printed no ExecCredential"),
        (printing(), "neither a token nor a certificate"),
        ({"user": {"exec": {"apiVersion": "v1", "command": "./absent"}}}, "No such file or directory: .*absent"),
        ({"user": {"auth-provider": {"name": "oidc"}}}, "the auth-provider oidc has no token yet"),
    ],
)
def test_credentials_that_cannot_be_had_name_the_cause(tmp_path, user, message):
    with pytest.raises(InputError, match=f"kubeconfig: cannot load credentials: .*{message}"):
        found(write_kubeconfig(tmp_path, user))


@pytest.mark.parametrize(
    ("user", "header"),
    [
        ({"username": "me", "password": "secret"}, "Basic bWU6c2VjcmV0"),
        ({"auth-provider": {"name": "oidc", "config": {"id-token": "t"}}}, "Bearer t"),
        ({}, None),
    ],
)
def test_the_older_ways_to_authenticate(tmp_path, user, header):
    assert found(write_kubeconfig(tmp_path, {"user": user})).authorization == header


@pytest.mark.parametrize("source", ["files", "data", "plugin"])
def test_a_client_certificate_is_presented(tmp_path, source):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    write_loopback_certificate(certificate, key)
    encoded = [base64.encodebytes(path.read_bytes()).decode() for path in (certificate, key)]
    user = {
        "files": {"user": {"client-certificate": "tls.crt", "client-key": "tls.key"}},
        "data": {"user": {"client-certificate-data": encoded[0], "client-key-data": encoded[1]}},
        "plugin": printing(clientCertificateData=certificate.read_text(), clientKeyData=key.read_text()),
    }[source]
    client = found(write_kubeconfig(tmp_path, user, **{"certificate-authority-data": encoded[0]})).tls
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    server.verify_mode = ssl.CERT_REQUIRED
    server.load_cert_chain(certificate, key)
    near, far = socket.socketpair()
    with near, far, ThreadPoolExecutor(1) as thread:
        accepted = thread.submit(server.wrap_socket, far, server_side=True)
        with client.wrap_socket(near, server_hostname="127.0.0.1"), accepted.result() as peer:
            assert peer.getpeercert(binary_form=True) == ssl.PEM_cert_to_DER_cert(certificate.read_text())
