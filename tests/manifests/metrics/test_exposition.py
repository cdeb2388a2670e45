from hypothesis import example, given
from hypothesis import strategies as st
from prometheus_client.core import Metric
from prometheus_client.exposition import generate_latest

from aliquot.manifests.metrics.exposition import Exposition, column, values


class Collected(list):
    def collect(self):
        return self


@given(
    st.sampled_from(["a_bytes", "a_seconds_total"]),
    st.dictionaries(st.sampled_from(["pod", "node", "uuid"]), st.text()),
    st.floats().filter(bool) | st.integers(0, 1 << 62),
)
@example("a_bytes", {"pod": 'a\\"} 1\nb{c="'}, 81000 << 20)
def test_a_page_is_what_prometheus_own_client_would_write(name, labels, value):
    page = Exposition()
    page.add(name, "What it means.", labels, value)
    family = Metric(name.removesuffix("_total"), "What it means.", "counter" if name.endswith("_total") else "gauge")
    family.add_sample(name, labels, value)
    assert b"".join(page.parts()) == generate_latest(Collected([family]))


@given(st.lists(st.tuples(st.text(), st.none() | st.integers(0, 1 << 62)), max_size=4), st.text())
@example([('a\\"} 1\nb{c="', 1), ("left out", None), ("", 0)], '"')
def test_columns_give_the_same_page_as_their_rows(rows, node):
    by_row, by_column = Exposition(), Exposition()
    for pod, value in rows:
        by_row.add("a_bytes", "What it means.", {"pod": pod, "node": node}, value)
    labels = {"pod": column(pod for pod, _ in rows), "node": node}
    by_column.add_all("a_bytes", "What it means.", labels, values(value for _, value in rows))
    assert b"".join(by_column.parts()) == b"".join(by_row.parts())
