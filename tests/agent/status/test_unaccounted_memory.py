from aliquot.agent.status.unaccounted_memory import UnaccountedMemory
from tests.support.agent import CARDS


def test_outside_memory_is_withheld_once_it_lasts_and_small_changes_are_passed_over():
    unaccounted, offered = UnaccountedMemory(), []
    for mib in (0, 6400, 0, 6400, 6400, 6300, 3200, 20000, 20000, 0):
        unaccounted.observe({"GPU-0": mib << 20})
        offered.append(unaccounted.offered(CARDS)[0].memory_mib)
    assert offered == [16000, 16000, 16000, 16000, 9600, 9600, 12800, 12800, 1, 16000]
