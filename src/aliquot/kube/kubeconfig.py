"""Has `kubernetes_asyncio` read kubeconfigs, and mends where it would read them otherwise than kubectl."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aliquot.kube.client_config import Configuration, kube_config

Headers = list[tuple[str, str]]


class Kubeconfig:
    def __init__(self, paths: str, context: str | None) -> None:
        filled = [str(path) for path in existing(paths) if path.is_fifo() or path.stat().st_size]
        if not filled:
            raise ValueError("it is empty")
        merged = kube_config.KubeConfigMerger(os.pathsep.join(filled))
        assert merged.config is not None
        for entry in merged.config.value["clusters"]:
            _mend(entry, "cluster")
        users = {entry.value["name"]: _mend(entry, "user") for entry in merged.config.value["users"]}
        # kubectl takes the first file's current context; the library would take the last.
        current = next(filter(None, (file.get("current-context") for file in merged.config_files.values())), None)
        self._loader = kube_config.KubeConfigLoader(merged.config, context or current, config_base_path=None)
        chosen: Any = self._loader.current_context
        self._user = users.get(chosen["context"].get("user"), {})

    async def load(self, settings: Configuration) -> Headers:
        """Returns the headers by which the user acts as another."""
        await self._loader.load_and_set(settings)
        return list(_impersonation(self._user))


def existing(paths: str) -> list[Path]:
    named = (Path(path).expanduser() for path in paths.split(os.pathsep) if path)
    return [path for path in named if path.exists()]


def _mend(entry: Any, key: str) -> dict[str, Any]:
    """An empty field is an absent one, and a plugin's relative path starts at its own file."""
    entry.name = f"{entry.path}/{entry.value['name']}"  # for errors, which would quote all of it, secrets included
    fields = {name: value for name, value in (entry.value.get(key) or {}).items() if value not in ("", None)}
    if os.sep in (command := fields.get("exec", {}).get("command", "")):
        fields["exec"]["command"] = str(Path(entry.path).absolute().parent / command)
    entry.value[key] = fields
    return fields


def _impersonation(user: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for field, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if field in user:
            yield header, str(user[field])
    for group in user.get("as-groups", ()):
        yield "Impersonate-Group", str(group)
    for key, values in user.get("as-user-extra", {}).items():
        yield from ((f"Impersonate-Extra-{quote(key, safe='')}", str(value)) for value in values)
