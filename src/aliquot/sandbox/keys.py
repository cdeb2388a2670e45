"""The sandbox's keys and certificates."""

from pathlib import Path

from aliquot.admission.certificates import self_signed
from aliquot.agent.host.files import write_whole


def write_private(path: Path, content: bytes) -> None:
    write_whole(path, content, 0o600)


def write_loopback_certificate(certificate: Path, key_path: Path, *other_hosts: str) -> None:
    hosts = dict.fromkeys(["localhost", "127.0.0.1", *other_hosts])
    pair = self_signed(f"aliquot-sandbox-{certificate.stem}", list(hosts), days=365)
    write_private(key_path, pair.key)
    write_private(certificate, pair.certificate)
