"""Small random clusters, tight enough that many pods only just fit, or only just do not."""

from hypothesis import strategies as st

from tests.support.builders.objects import container, node, pod

cards = st.fixed_dictionaries(
    {
        "memory_mib": st.sampled_from([8000, 12000, 16000]),
        "slots": st.sampled_from([32, 32, 2, 3]),
        "numa": st.integers(0, 1),
        "model": st.sampled_from(["T4", "T4", "L40"]),
        "healthy": st.sampled_from([True] * 7 + [False]),
    }
)
_memory = st.one_of(
    st.fixed_dictionaries({"mem": st.sampled_from([2000, 4000, 5000, 6000, 8000, 11000])}),
    st.fixed_dictionaries({"percent": st.sampled_from([25, 50, 100])}),
)
_extras = st.fixed_dictionaries(
    {},
    optional={"cores": st.sampled_from([0, 30, 50, 100]), "gpu": st.sampled_from([1, 1, 2]), "cpu": st.integers(1, 3)},
)
limits = st.one_of(st.builds(dict.__or__, _memory, _extras), _memory, _extras)
_annotations = st.sampled_from(
    [{}] * 6
    + [
        {"nvidia.com/numa-bind": "true"},
        {"nvidia.com/use-gputype": "T4"},
        {"hami.io/gpu-scheduler-policy": "mutex"},
        {"hami.io/gpu-scheduler-policy": "spread", "hami.io/node-scheduler-policy": "spread"},
    ]
)


def nodes(name):
    # The kubelet's counts are tested elsewhere, so here they are never short.
    plenty = {"nvidia.com/gpu": 500, "aliquot.io/slot": 500}
    return st.builds(
        lambda some, cpu: node(name, *some, room=plenty | {"cpu": cpu}),
        st.lists(cards, min_size=1, max_size=3),
        st.sampled_from([6, 64]),
    )


def pods(name):
    return st.builds(
        lambda apps, inits, annotations: pod(
            name,
            *(container(f"app-{at}", **wanted) for at, wanted in enumerate(apps)),
            init=[container(f"init-{at}", sidecar=stays, **wanted) for at, (stays, wanted) in enumerate(inits)],
            annotations=annotations,
        ),
        st.lists(limits, min_size=1, max_size=3),
        st.one_of(st.just([]), st.lists(st.tuples(st.booleans(), limits), max_size=2)),
        _annotations,
    )


@st.composite
def clusters(draw):
    some_nodes = [draw(nodes(f"n{at}")) for at in range(draw(st.integers(1, 3)))]
    return some_nodes, [draw(pods(f"p{at}")) for at in range(draw(st.integers(1, 7)))]
