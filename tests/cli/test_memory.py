"""Python is told to look for cycles seldom, so an engine that is dropped must go without such a search."""

import gc

import pytest

from aliquot.cluster.plan import plan
from aliquot.engine.ledger.ledger import Ledger
from aliquot.engine.state.session import Session
from tests.support.in_process import run

NODES = "sn,cpu_milli,memory_mib,gpu,model\nonly,64000,262144,2,V100\n"
PODS = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n" + "".join(
    f"pod-{index},1000,1024,1,600,{index},{index + 10}\n" for index in range(4)
)


def engine_parts():
    return sum(type(thing) in (Session, Ledger) for thing in gc.get_objects())


def parts_left_by(*arguments):
    gc.collect()
    gc.disable()
    try:
        before = engine_parts()
        done = run(*arguments)
        assert done.returncode == 0, done.stderr
        return engine_parts() - before
    finally:
        gc.enable()


@pytest.mark.parametrize("command", ["plan", "plan --repack", "why ml/tune"])
def test_a_command_on_files_leaves_no_engine_behind(command):
    assert parts_left_by(*command.split(), "examples/") == 0


@pytest.mark.parametrize("flags", [[], ["--leave"]])
def test_a_replay_leaves_no_engine_behind(tmp_path, flags):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "pods.csv").write_text(PODS)
    assert parts_left_by("simulate", f"--nodes={tmp_path}/nodes.csv", f"--pods={tmp_path}/pods.csv", *flags) == 0


def test_a_plan_is_made_without_full_collections_and_allows_them_afterwards(monkeypatch):
    before, meanwhile, make_plan = gc.get_threshold(), [], plan.make_plan

    def recording(*arguments, **options):
        meanwhile.append(gc.get_threshold())
        return make_plan(*arguments, **options)

    monkeypatch.setattr(plan, "make_plan", recording)
    assert run("plan", "examples/").returncode == 0
    assert [thresholds[:2] for thresholds in meanwhile] == [before[:2]]
    assert meanwhile[0][2] > 1000 * before[2]
    assert gc.get_threshold() == before
