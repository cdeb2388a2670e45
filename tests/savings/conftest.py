import pytest

from tests.support.builders.savings import Savings


@pytest.fixture
def savings(tmp_path):
    return lambda *items, flags=(): Savings(tmp_path, list(items), *flags)
