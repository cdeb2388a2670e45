"""Kubeconfigs as kubectl reads them, and credentials that change under a running process."""

import asyncio
import json

import pytest

from aliquot.kube.credentials import Credentials, Target
from aliquot.model.errors import InputError
from aliquot.sandbox.keys import write_loopback_certificate


def test_a_certificate_that_is_renewed_in_place_is_taken_up(tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    write_loopback_certificate(certificate, key)
    cluster = {"server": "https://127.0.0.1:1", "certificate-authority": str(certificate)}
    config = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"client-certificate": str(certificate), "client-key": str(key)}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    credentials = asyncio.run(Credentials.find(Target(str(tmp_path / "kubeconfig"))))

    def reloaded():
        credentials.expire()
        asyncio.run(credentials.refresh())
        return credentials.tls

    first = credentials.tls
    assert reloaded() is first  # so that its connections are kept
    write_loopback_certificate(certificate, key)
    assert reloaded().get_ca_certs() != first.get_ca_certs()


def written(folder, user, **cluster):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1", **cluster}}],
        "users": [{"name": "u", **user}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    return str(folder / "kubeconfig")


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
        assert found(written(tmp_path, user)).authorization == "Bearer t"


def test_an_empty_file_or_field_is_an_absent_one(tmp_path):
    write_loopback_certificate(tmp_path / "ca.crt", tmp_path / "ca.key")
    (tmp_path / "empty").touch()
    (tmp_path / "token").write_text("t")
    user = {"user": {"token": "", "tokenFile": "token", "exec": None}}
    path = written(tmp_path, user, **{"certificate-authority": "ca.crt", "certificate-authority-data": ""})
    credentials = found(f"{tmp_path / 'empty'}:{path}")
    assert (credentials.authorization, len(credentials.tls.get_ca_certs())) == ("Bearer t", 1)
    with pytest.raises(InputError, match="it is empty"):
        found(str(tmp_path / "empty"))


def test_an_error_does_not_quote_a_users_secrets(tmp_path):
    with pytest.raises(InputError, match="Expected key name") as caught:
        found(written(tmp_path, {"user": {"token": "s3cret", "auth-provider": {"name": None}}}))
    assert "s3cret" not in str(caught.value)
