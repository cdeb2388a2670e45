"""An elastic container borrows what nobody needs, and every grant is honoured all the same."""

import os
import shutil
import signal
import struct
import subprocess
import sys

import pytest

from aliquot.agent.containers.policy_file import LoanFlag
from aliquot.agent.containers.usage_file import read_requests
from aliquot.agent.memory.lending import KEPT_BYTES
from aliquot.sandbox import proc_folder
from aliquot.selftest import routes
from aliquot.selftest.cuda import OUT
from aliquot.selftest.routes import ROUTES, STEP
from aliquot.selftest.worker import Ended, Worker
from tests.support.cluster import eventually
from tests.support.driver.gpus import is_refused
from tests.support.driver.lending import CARD, CARD_MIB, MIB, UUIDS, Node

CONTEXT_MIB = 2
RELEASE_THRESHOLD = 4
THREADED = """
from concurrent.futures import ThreadPoolExecutor
from aliquot.selftest.worker import OUT, CudaError, Program, serve

class Threaded(Program):
    def take_at_once(self, count, size):
        def take(turn):
            self.use(0)
            self.allocate(size) if turn % 2 else self.call("cuMemAllocAsync", OUT, size, 0)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(take, range(count)))

serve(Threaded, (CudaError,))
"""


@pytest.fixture
def idle_node(tmp_path):
    with Node(tmp_path) as node:
        yield node
        assert not node.errors(), (tmp_path / "log").read_text()


@pytest.fixture
def node(idle_node):
    idle_node.start_agent()
    return idle_node


def take(pod, mib):
    return routes.plain(pod.worker, mib * MIB)


def fill(pod):
    """Take all that a query shows as free."""
    return routes.plain(pod.worker, free_bytes(pod))


def free_bytes(pod):
    return pod.worker.call("cuMemGetInfo_v2", OUT, OUT)[0]


def is_alive(worker):
    try:
        return bool(worker.ask("device_count"))
    except Ended:
        return False


def begin_to_take(pod, mib):
    """Returns once the allocation waits. `pod.worker.receive()` gives its outcome."""
    pod.worker.send("allocate", mib * MIB)
    eventually(lambda: read_requests(pod.container.usage_file, 1, 0) != (0, ()))


def test_it_borrows_up_to_its_ceiling_by_every_route(node):
    pod = node.run("a", 100, 2048 + 4)
    for route in ROUTES.values():
        route(pod.worker, 2048 * MIB)()
        assert is_refused(route, pod.worker, 2048 * MIB + STEP)
    assert (pod.waits().failed, node.stops()) == (0, [])


def test_it_borrows_all_that_is_promised_to_nobody_and_nothing_of_a_grant_with_no_ceiling(node):
    fixed, borrower = node.run("fixed", 3000), node.run("borrower", 1000, CARD_MIB)
    assert is_refused(take, borrower, 5000)
    assert f"limit={5000 * MIB} " in borrower.container.log()[0]
    take(borrower, 5000 - CONTEXT_MIB)
    take(fixed, 3000 - CONTEXT_MIB)
    assert is_refused(take, fixed, 1)
    assert (fixed.waits().count, node.stops(), node.driver.denials(CARD)) == (0, [], 0)


def test_queries_show_the_ceiling_as_the_size_and_what_could_be_had_as_free(node):
    node.run("fixed", 2000)
    owner, borrower = node.run("owner", 3000, 4000), node.run("borrower", 1000, 7000)
    free = (6000 - 2 * CONTEXT_MIB) * MIB - KEPT_BYTES
    assert borrower.worker.call("cuMemGetInfo_v2", OUT, OUT) == (free, 7000 * MIB)
    assert borrower.worker.call("cuDeviceTotalMem_v2", OUT, 0) == 7000 * MIB
    both = [(7000 * MIB, free, 7000 * MIB - free), (7000 * MIB, free, CONTEXT_MIB * MIB)]
    assert borrower.worker.ask("nvml_memory", CARD) == both
    fill(borrower)
    assert (free_bytes(borrower), free_bytes(owner)) == (0, (3000 - CONTEXT_MIB) * MIB)


@pytest.mark.parametrize("route", [routes.plain, routes.handle, routes.array, routes.default_pool, routes.graph])
def test_an_owner_waits_while_a_borrower_is_stopped(route, node):
    owner, borrower = node.run("owner", 4100, 5000), node.run("borrower", 1000, CARD_MIB)
    helper = borrower.add_process(None)
    take(borrower, 7000)
    route(owner.worker, 4096 * MIB)
    assert not is_alive(borrower.worker)
    assert not is_alive(helper)
    message = (
        f"container main was stopped: it held 7002 MiB of {CARD} with a grant of 1000 MiB, and owner/owner "
        "(container main) needed 3102 MiB back for its own grant"
    )
    assert eventually(node.stops) == [("borrower", message)]
    assert (owner.waits().count, owner.container.log(), node.driver.denials(CARD)) == (1, [], 0)


def test_only_the_borrower_that_is_furthest_over_is_stopped(node):
    owner, near, far = node.run("owner", 3000, 4000), node.run("near", 3500, 8000), node.run("far", 500, 8000)
    take(near, 4500)
    take(far, 3000)
    take(owner, 2900)
    assert (is_alive(near.worker), is_alive(far.worker)) == (True, False)


def test_a_borrower_that_trims_its_pool_at_its_next_call_is_not_stopped(idle_node):
    idle_node.start_agent(grace_seconds=600)
    owner, borrower = idle_node.run("owner", 4000, 5000), idle_node.run("borrower", 1000, CARD_MIB)
    pool = borrower.worker.call("cuDeviceGetDefaultMemPool", OUT, 0)
    borrower.worker.call("cuMemPoolSetAttribute", pool, RELEASE_THRESHOLD, struct.pack("q", -1))
    borrower.worker.ask("kernel")
    routes.default_pool(borrower.worker, 7040 * MIB)()
    begin_to_take(owner, 3000)
    eventually(lambda: borrower.loan().flags & LoanFlag.IS_VICTIM)
    assert idle_node.driver.used_bytes(CARD) > 7040 * MIB
    borrower.worker.ask("spin", 0)
    owner.worker.receive()
    assert is_alive(borrower.worker)


def test_while_the_card_is_short_a_victim_is_refused_and_another_borrower_waits(idle_node):
    idle_node.start_agent(grace_seconds=600)
    owner, near, far = (idle_node.run(name, 2000, CARD_MIB) for name in ("owner", "near", "far"))
    take(near, 2500)
    give_back = take(far, 5000)
    begin_to_take(owner, 1900)
    eventually(lambda: near.loan().flags & LoanFlag.IS_RECALLED)
    begin_to_take(near, 500)
    assert is_refused(take, far, 2)
    give_back()
    assert owner.worker.receive()
    assert near.worker.receive()


def test_threads_that_borrow_or_take_back_at_once_all_get_their_memory(tmp_path, either_build):
    with Node(tmp_path, either_build) as node:
        node.start_agent()
        pods = node.run("borrower", 100, CARD_MIB), node.run("owner", 7000, 7500)
        for pod in pods:
            pod.add_process(command=[sys.executable, "-c", THREADED]).ask("take_at_once", 72, 96 * MIB)
        assert (is_alive(pods[0].worker), node.driver.denials(CARD)) == (False, 0)


def test_an_allocation_that_the_driver_has_yet_to_make_is_not_lent(node):
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    node.driver.fail(CARD, "cuMemAllocManaged", -signal.SIGSTOP)
    owner.worker.send("call", "cuMemAllocManaged", OUT, 3000 * MIB, 1)
    os.waitid(os.P_PID, owner.worker.pid, os.WSTOPPED)
    assert node.driver.used_bytes(CARD) == 2 * CONTEXT_MIB * MIB
    assert is_refused(take, borrower, 6000)
    take(borrower, 4000)


def test_an_owner_waits_for_the_memory_of_a_borrower_whose_pod_has_gone(node):
    node.run("fixed", 2000)
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    take(borrower, 5000)
    node.ask("remove", borrower.uid)
    begin_to_take(owner, 2500)
    eventually(lambda: owner.loan().flags & LoanFlag.CARD_IS_SHORT)
    assert node.driver.used_bytes(CARD) < 5100 * MIB
    borrower.end()
    assert owner.worker.receive()


def test_no_borrower_is_stopped_for_memory_that_an_ending_neighbour_has_yet_to_free(node):
    fixed, borrower = node.run("fixed", 3000), node.run("borrower", 1000, CARD_MIB)
    take(fixed, 2900)
    take(borrower, 4900)
    shutil.rmtree(node.folder / "proc" / str(fixed.worker.pid))  # it cannot be found, and still holds its memory
    flags = eventually(lambda: borrower.loan().flags & (LoanFlag.CARD_IS_SHORT | LoanFlag.IS_VICTIM))
    assert flags == LoanFlag.CARD_IS_SHORT
    fixed.end()
    eventually(lambda: borrower.loan().flags == LoanFlag.CARD_HAS_BORROWERS)
    assert (is_alive(borrower.worker), node.stops()) == (True, [])


def test_a_request_ends_with_its_process(idle_node):
    idle_node.start_agent(grace_seconds=600)
    owner, borrower = idle_node.run("owner", 4000, 5000), idle_node.run("borrower", 1000, CARD_MIB)
    take(borrower, 7000)
    begin_to_take(owner, 3000)
    eventually(lambda: borrower.loan().flags & LoanFlag.IS_VICTIM)
    owner.end()
    eventually(lambda: borrower.loan().flags == LoanFlag.CARD_HAS_BORROWERS)


@pytest.mark.parametrize("ceiling", [0, 6000])
def test_memory_is_taken_back_before_a_new_container_starts_and_before_a_grant_grows(ceiling, node):
    borrower = node.run("borrower", 1000, CARD_MIB, is_named=False)
    fill(borrower)
    new = node.run("new", 3000, ceiling)
    assert not is_alive(borrower.worker)
    take(new, 3000 - CONTEXT_MIB)
    borrower.start()
    fill(borrower)
    new.resize(5000)
    assert not is_alive(borrower.worker)
    take(new, 2000)
    assert ["new/new (container main)" in message for _, message in node.stops()] == [True, True]
    assert (new.waits().count, node.driver.denials(CARD)) == (0, 0)


def test_a_grant_can_grow_past_its_ceiling_and_shrink_below_it(node):
    pod, borrower = node.run("a", 1000, 2000), node.run("borrower", 1000, CARD_MIB)
    take(borrower, 7000)
    pod.resize(3000)
    take(pod, 3000 - CONTEXT_MIB)()
    pod.resize(1000)
    eventually(lambda: pod.loan().ceiling)
    take(pod, 2000 - CONTEXT_MIB)
    assert is_refused(take, pod, 1)


def test_code_that_is_loaded_inside_a_grant_waits_for_a_borrower_too(node):
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    fill(borrower)
    owner.worker.ask("load_code", 2000 * MIB)
    assert not is_alive(borrower.worker)
    assert owner.container.log() == []


def test_code_is_borrowed_for_and_is_refused_if_that_would_take_a_neighbours_grant(idle_node):
    idle_node.start_agent(grace_seconds=600)
    idle_node.run("fixed", 4000)
    borrower = idle_node.run("borrower", 1000, CARD_MIB)
    borrower.worker.ask("load_code", 3000 * MIB)
    assert is_refused(borrower.worker.ask, "load_code", 3000 * MIB)
    assert idle_node.driver.used_bytes(CARD) < 3100 * MIB


def test_a_container_with_no_ceiling_gets_its_grant_from_a_borrower_that_evades_the_shim(node):
    fixed, borrower = node.run("fixed", 4000), node.run("borrower", 1000, CARD_MIB)
    bare = borrower.add_process(LD_PRELOAD="")
    routes.plain(bare, 7000 * MIB)
    take(fixed, 4000 - CONTEXT_MIB)
    assert (is_alive(bare), fixed.container.log()) == (False, [])


def test_a_usage_file_that_lies_hides_no_memory_and_costs_no_neighbour_any(node):
    owner, liar, honest = node.run("owner", 3000, 4000), node.run("liar", 1000, 8000), node.run("honest", 1000, 8000)

    def claim(mib):
        with liar.container.usage_file.open("r+b") as file:
            file.seek(128)
            file.write(struct.pack("Q", mib * MIB))

    take(honest, 2000)
    claim(8000)
    take(honest, 1000)
    claim(CONTEXT_MIB)
    take(liar, 4000)
    claim(0)
    take(owner, 2900)
    assert [name for name, _ in eventually(node.stops)] == ["liar"]


def test_memory_of_the_host_is_not_lent_and_nobody_waits_for_it(node):
    pod = node.run("a", 7000, CARD_MIB)
    with Worker(os.environ | node.driver.environment(), subprocess.DEVNULL) as host:
        host.ask("use", 0)
        routes.plain(host, 3000 * MIB)
        assert is_refused(take, pod, 7500)
        assert node.driver.denials(CARD) == 0
        assert is_refused(take, pod, 6000)
    assert ["denied by the driver" in line for line in pod.container.log()] == [False, True]
    assert pod.waits().failed == 0


def test_each_card_lends_by_itself(node):
    node.run("fixed", 6000, cards=UUIDS[1:], CUDA_VISIBLE_DEVICES="1")
    pod = node.run("a", 1000, CARD_MIB, cards=UUIDS)
    take(pod, 7000)
    second = pod.add_process(1)
    routes.plain(second, 1990 * MIB)
    assert is_refused(routes.plain, second, 10 * MIB)


def test_a_report_only_container_lends_nothing_and_is_never_stopped(node):
    owner, other = node.run("owner", 4000, 5000), node.run("other", 1000, CARD_MIB)
    take(other, 7000)
    node.ask("set_report_only", {"owner"})
    take(owner, 3900)()
    other.start()
    assert is_refused(take, other, 4100)
    take(owner, 6000)
    node.run("new", 3000)
    assert [name for name, _ in node.stops()] == ["other"]


def test_nothing_is_lent_where_nvml_has_no_figures_for_processes(node):
    node.driver.set_wsl(CARD, True)
    node.driver.fail(CARD, "nvmlDeviceGetComputeRunningProcesses_v3", 3)
    pod = node.run("a", 1000, CARD_MIB)
    take(pod, 1000 - CONTEXT_MIB)
    assert is_refused(take, pod, 2)


def test_a_container_whose_shim_knows_no_loans_keeps_its_grant_with_a_margin(node):
    old, borrower = node.run("old", 3000, CARD_MIB, knows_loans=False), node.run("borrower", 1000, CARD_MIB)
    assert free_bytes(borrower) == (5000 - 256 - CONTEXT_MIB) * MIB
    fill(borrower)
    take(old, 3000 - CONTEXT_MIB)
    assert is_refused(take, old, 2)
    assert (node.stops(), node.driver.denials(CARD)) == ([], 0)


def test_an_owner_waits_for_an_agent_that_restarts_and_nothing_is_lent_meanwhile(node):
    fixed = node.run("fixed", 1000)
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    take(borrower, 6000)
    node.agent.kill()
    assert is_refused(take, borrower, 200)
    take(fixed, 1000 - CONTEXT_MIB)
    begin_to_take(owner, 3900)
    node.start_agent()
    owner.worker.receive()
    assert (is_alive(borrower.worker), node.driver.denials(CARD)) == (False, 0)


def test_the_wait_for_an_agent_that_stays_down_has_a_bound(idle_node):
    idle_node.start_agent(wait_seconds=1)
    owner, borrower = idle_node.run("owner", 4000, 5000), idle_node.run("borrower", 1000, CARD_MIB)
    take(borrower, 7000)
    idle_node.agent.kill()
    assert is_refused(take, owner, 3000)
    assert owner.container.log()[-1].startswith(
        f"aliquot: GPU memory within the limit, not returned in time: request={3000 * MIB} used={2 * MIB} "
        f"limit={4000 * MIB} "
    )
    assert (owner.waits().failed, owner.container.usage().refusals) == (1, 0)
    assert owner.waits().seconds >= 1


def test_after_a_rollback_containers_are_held_to_their_grants_until_they_restart(node):
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    give_back = take(borrower, 7000)
    node.agent.kill()
    for pod in (owner, borrower):
        pod.container.policy_file.chmod(0o644)  # all else that an earlier agent writes there is as it was
    give_back()
    eventually(lambda: borrower.worker.call("cuDeviceTotalMem_v2", OUT, 0) == 1000 * MIB)
    take(owner, 4000 - CONTEXT_MIB)
    node.start_agent()
    assert is_refused(take, borrower, 1000)
    borrower.start()
    take(borrower, 3000)


def test_no_process_is_killed_that_only_has_a_borrowers_id(node):
    """The listed /proc is of another PID namespace, or the ID has been given out again."""
    owner, borrower = node.run("owner", 4000, 5000), node.run("borrower", 1000, CARD_MIB)
    take(borrower, 7000)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        root = node.folder / "proc"
        proc_folder.enter(root, bystander.pid, proc_folder.container_cgroup(borrower.uid, borrower.id))
        (root / f"{bystander.pid}/stat").unlink()
        (root / f"{bystander.pid}/stat").symlink_to(f"/proc/{os.getppid()}/stat")
        take(owner, 3000)
        eventually(node.stops)
        bystander.terminate()
        assert bystander.wait() == -signal.SIGTERM
