"""The sandbox's keys and certificates."""

import os
from pathlib import Path

from aliquot.admission.certificates import key_text, new_key, self_signed


def write_private(path: Path, content: bytes) -> None:
    """Readable by this user alone, and whole or absent."""
    draft = path.with_name(f".{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
        stream.write(content)
    draft.replace(path)


def write_key(path: Path) -> None:
    write_private(path, key_text(new_key()))


def write_loopback_certificate(certificate: Path, key_path: Path) -> None:
    pair = self_signed(f"aliquot-sandbox-{certificate.stem}", ["localhost", "127.0.0.1"], days=365)
    write_private(key_path, pair.key)
    write_private(certificate, pair.certificate)
