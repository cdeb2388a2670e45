"""Credentials that change under a running process."""

import asyncio
import json

from aliquot.kube.credentials import Credentials, Target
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
