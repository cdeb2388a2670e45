import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from aliquot.model.errors import PodError

pytest.register_assert_rewrite("tests.support.elastic_cases")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def pod_errors(request, monkeypatch):
    """The exceptions that Aliquot kept to one pod. They fail any test that does not ask for this list."""
    errors, make = [], PodError.of
    monkeypatch.setattr(PodError, "of", lambda *arguments: errors.append(make(*arguments)) or errors[-1])
    yield errors
    if errors and "pod_errors" not in request.function.__code__.co_varnames:
        raise errors[0].cause


@pytest.fixture
def socket_folder(tmp_path):
    """`tmp_path` by a short name, since a socket's path must be short."""
    descriptor = os.open(tmp_path, os.O_RDONLY)
    yield Path(f"/proc/{os.getpid()}/fd/{descriptor}")
    os.close(descriptor)


def pytest_collection_modifyitems(items):
    """Spread the integration files, which mostly wait, evenly among the others, which mostly compute."""
    files = list(dict.fromkeys(item.path for item in items))
    live = [path for path in files if path.is_relative_to(Path(__file__).parent / "integration")]
    others = [path for path in files if path not in live]
    # The long live files must not be the last to start, so they are spread over the first two thirds.
    position = {path: index / len(others) for index, path in enumerate(others)}
    position |= {path: index / len(live) * 2 / 3 for index, path in enumerate(live)}
    items.sort(key=lambda item: (position[item.path], item.path))
