"""The agent's throttle in simulated time, on a card that is sampled as the driver samples it."""

import itertools

import pytest

from aliquot.agent.compute.launch_costs import LaunchCosts, Stretch
from tests.support.driver.pacing import Simulation, varies, waits

STEADY = waits((4, 0.005))
SHORT, LONG = waits((200, 1e-4)), waits((1, 0.05))
QUEUEING = waits((1, 0.02), ahead=0.08)
SAMPLE_SECONDS = (1 / 5, 1 / 6)


@pytest.fixture(params=[False, True], ids=["idle-is-nobodys", "idle-is-last-users"])
def simulate(request, tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def simulate(seed=0):
        (folder := next(folders)).mkdir()
        return Simulation(folder, seed, SAMPLE_SECONDS[seed % 2], credits_last_user=request.param)

    return simulate


@pytest.fixture
def simulation(simulate):
    return simulate()


@pytest.mark.parametrize(
    ("small", "large", "seeds"),
    [(STEADY, STEADY, 12), (QUEUEING, QUEUEING, 12), (SHORT, LONG, 4), (LONG, SHORT, 4)],
    ids=["5ms", "queueing", "short", "long"],
)
def test_limits_of_30_and_70_hold_within_five_points_over_a_minute(small, large, seeds, simulate):
    for seed in range(seeds):
        simulation = simulate(seed)
        simulation.add(30, small)
        simulation.run(0.25 + seed % 4)
        simulation.add(70, large)
        simulation.run(10)
        ran = simulation.run(60)
        assert ran == pytest.approx([30, 70], abs=5), seed
        assert simulation.reported == pytest.approx(ran, abs=5), seed


@pytest.mark.parametrize("limits", [(30, 30), (20, 40), (10, 20, 30)])
def test_limits_that_leave_the_card_partly_idle_hold(limits, simulate):
    for seed in range(3):
        simulation = simulate(seed)
        for cores, program in zip(limits, (STEADY, LONG, SHORT), strict=False):
            simulation.add(cores, program)
        simulation.run(10)
        ran = simulation.run(60)
        assert ran == pytest.approx(limits, abs=5), seed
        assert simulation.reported == pytest.approx(ran, abs=5), seed


def test_kernels_that_keep_changing_size_are_held_over_minutes(simulation):
    for cores in (30, 70):
        simulation.add(cores, varies(0.005, spread=0.7, seconds=2))
    simulation.run(10)
    assert simulation.run(180) == pytest.approx([30, 70], abs=5)


def test_a_limit_binds_only_while_a_neighbour_wants_the_card(simulate):
    for seed in range(5):
        simulation = simulate(seed)
        limited, neighbour = simulation.add(30, STEADY), simulation.add(70)
        assert (simulation.run(20), limited.pace) == (pytest.approx([100, 0], abs=1), 0)
        neighbour.start(LONG)
        simulation.run(0.5)
        assert limited.pace
        assert simulation.run(10)[1] > 55, seed  # with no limit it would get 50
        assert simulation.run(60) == pytest.approx([30, 70], abs=5), seed
        neighbour.stop()
        simulation.run(12)
        assert simulation.run(5) == pytest.approx([100, 0], abs=1)


@pytest.mark.parametrize(
    ("program", "has_shim"),
    [(STEADY, False), (waits((1, 1e-5), pause=1), True), (waits((1, 60)), True)],
    ids=["no-shim", "too-short-to-sample", "one-long-kernel"],
)
def test_any_work_of_a_neighbour_makes_a_limit_bind(program, has_shim, simulation):
    simulation.add(30, STEADY)
    simulation.add(0, program, has_shim=has_shim)
    simulation.run(15)
    assert simulation.run(120)[0] == pytest.approx(30, abs=5)


@pytest.mark.parametrize("cores", [10, 30, 70, 95])
@pytest.mark.parametrize("kernels", [(2000, 5e-6), (20, 0.005), (1, 0.2)], ids=["5us", "5ms", "200ms"])
def test_a_forced_limit_binds_on_a_card_of_its_own(cores, kernels, simulation):
    simulation.add(cores, waits(kernels), always_paced=True)
    simulation.run(5)
    ran = simulation.run(30)
    assert ran == pytest.approx([cores], abs=2)
    assert simulation.reported == pytest.approx(ran, abs=1)


@pytest.mark.parametrize("cores", [30, 70])
@pytest.mark.parametrize(
    "phases",
    [[(1, 1)], [(100, 1e-4), (1, 1)], [(3000, 2e-5), (40, 0.02)], [(50000, 4e-5), (100, 0.02)]],
    ids=["one-second", "long-tail", "two-phases", "long-phases"],
)
def test_uneven_kernels_get_their_share_over_time(cores, phases, simulation):
    simulation.add(cores, waits(*phases), always_paced=True)
    simulation.run(20)
    assert simulation.run(120) == pytest.approx([cores], abs=3)


@pytest.mark.parametrize("cores", [30, 70, 90])
def test_a_program_that_never_waits_for_the_card_settles_once_its_queue_has_run(cores, simulation):
    simulation.add(cores, waits((10**9, 0.02)), always_paced=True)
    simulation.run(60)
    assert [simulation.run(10)[0] for _ in range(6)] == pytest.approx([cores] * 6, abs=2)


@pytest.mark.parametrize(("before", "after"), [((1000, 1e-5), (5, 0.02)), ((1, 0.1), (100, 1e-4))])
def test_the_pace_follows_a_change_of_kernels(before, after, simulation):
    container = simulation.add(30, waits(before), always_paced=True)
    simulation.run(20)
    container.start(waits(after))
    simulation.run(15)
    assert simulation.run(10) == pytest.approx([30], abs=5)


@pytest.mark.parametrize(("before", "after"), [(SHORT, LONG), (LONG, SHORT)], ids=["longer", "shorter"])
def test_the_pace_follows_a_change_of_kernels_beside_a_neighbour(before, after, simulation):
    container = simulation.add(30, before)
    simulation.add(70, STEADY)
    simulation.run(60)
    container.start(after)
    simulation.run(30)
    assert simulation.run(60) == pytest.approx([30, 70], abs=5)


def test_nothing_winds_up_while_idle_and_with_no_samples_there_is_no_limit(simulation):
    container = simulation.add(30, STEADY, always_paced=True)
    simulation.run(20)
    container.stop()
    simulation.run(200)
    container.start(STEADY)
    assert simulation.run(3)[0] < 40
    simulation.has_figures = False
    simulation.run(1)
    assert (container.pace, simulation.throttle.busy(0)) == (0, [None])


def test_paces_outlive_a_killed_agent_and_the_next_one_lifts_those_that_no_longer_bind(simulation):
    limited, neighbour = simulation.add(30, STEADY), simulation.add(70, STEADY)
    simulation.run(60)
    neighbour.stop()
    assert simulation.run(20, has_agent=False)[0] == pytest.approx(30, rel=0.35)  # it may have been varied just then
    simulation.restart_agent()
    assert simulation.run(5)[0] == pytest.approx(30, abs=5)
    simulation.run(6)
    assert limited.pace == 0


def test_an_agent_that_stops_in_order_leaves_only_forced_limits_and_the_next_one_restores_the_rest(simulation):
    forced, limited = simulation.add(20, STEADY, always_paced=True), simulation.add(30, STEADY)
    simulation.run(20)
    assert limited.pace
    simulation.throttle.stop()
    assert simulation.run(20, has_agent=False) == pytest.approx([20, 80], abs=3)
    simulation.restart_agent()
    simulation.run(10)
    assert (simulation.run(60), bool(forced.pace)) == (pytest.approx([20, 30], abs=5), True)


@pytest.mark.parametrize("owner", ["the MPS server", None])
def test_work_that_nvml_puts_under_another_process_is_neither_paced_nor_reported(owner, simulation):
    simulation.add(30, STEADY, always_paced=True)
    simulation.restart_agent(lambda pid, now: owner)
    simulation.run(20)
    assert (simulation.run(20), simulation.reported) == (pytest.approx([100], abs=1), [0])


@pytest.mark.parametrize("most", [0, 100, 2**50], ids=["none", "plausible", "huge"])
def test_false_counts_of_launches_do_not_take_a_neighbours_part(most, simulate):
    for seed in range(3):
        simulation = simulate(seed)
        simulation.add(30, STEADY)
        damaged = simulation.add(0, STEADY)
        simulation.add(0, waits((1, 1e-4), pause=1))
        for _ in range(2):
            ran = 0
            for _ in range(120):
                damaged.launches = simulation.chance.randint(0, most)
                ran += simulation.run(0.5)[0] / 120
        assert ran == pytest.approx(30, abs=7), seed


def stretch(launches, costs, owned=None):
    spent = {user: count * costs[user] for user, count in launches.items()}
    return Stretch(2, 0.2, sum(spent.values()), launches, owned or spent, 0)


def test_a_wrong_estimate_does_not_become_a_certainty_when_the_neighbour_leaves():
    costs, true = LaunchCosts(), {"stays": 0.02, "leaves": 0.02, "comes": 0.02}
    for _ in range(5):
        costs.learn(stretch({"stays": 30, "leaves": 70}, true, owned={"stays": 0.5, "leaves": 1.5}))
    assert costs.seconds["stays"] < 0.018
    costs.forget("leaves")
    for _ in range(40):
        costs.learn(stretch({"stays": 30, "comes": 70}, true))
    assert costs.seconds == pytest.approx({"stays": 0.02, "comes": 0.02}, rel=0.05)


def test_launches_that_fill_a_new_users_queue_do_not_lower_its_cost():
    costs, true = LaunchCosts(), {"first": 0.02, "second": 0.02}
    costs.learn(stretch({"first": 50}, {"first": 0.016}))
    for _ in range(30):
        costs.learn(stretch({"first": 30, "second": 70}, true))
    assert costs.seconds == pytest.approx(true, rel=0.05)
