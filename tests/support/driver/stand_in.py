"""Fixtures on the stand-in driver, which the tests of the shim, the agent and selftest share."""

import ctypes
import itertools
from contextlib import ExitStack

import pytest

from aliquot.agent.cards.nvml import Nvml
from aliquot.agent.containers.policy_file import Limit, Policy
from aliquot.agent.host.libraries import stand_in_folder
from aliquot.sandbox.driver import StandInDriver
from aliquot.selftest.container import Container
from tests.support.driver.gpus import CARDS, LIMIT, UUIDS


@pytest.fixture
def driver(tmp_path):
    return StandInDriver.create(tmp_path / "driver", CARDS)


@pytest.fixture
def state_folder(tmp_path):
    return tmp_path


@pytest.fixture
def new_container(driver, state_folder):
    """`limits` has bytes by the card's index."""
    folders = (state_folder / f"container-{number}" for number in itertools.count())
    with ExitStack() as stack:

        def new_container(limits=None, report_only=False, measured=False, **variables):
            listed = tuple(Limit(UUIDS[index], size) for index, size in (limits or {0: LIMIT}).items())
            policy = Policy(listed, report_only, measured=measured)
            container = Container(next(folders), policy, driver.environment() | variables)
            return stack.enter_context(container)

        yield new_container


@pytest.fixture
def container(new_container):
    return new_container()


@pytest.fixture
def worker(container):
    return container.start()


@pytest.fixture
def nvml(driver, monkeypatch):
    """In this process. Once it is loaded by its path, the stand-in answers to NVML's name."""
    ctypes.CDLL(str(stand_in_folder() / "libnvidia-ml.so.1"))
    monkeypatch.setenv("ALIQUOT_STAND_IN", driver.environment()["ALIQUOT_STAND_IN"])
    with Nvml() as nvml:
        yield nvml
