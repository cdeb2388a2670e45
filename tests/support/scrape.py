"""Reads a metrics page with Prometheus' own client."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def fetch(url, seconds=60):
    """The reply's text. Raises OSError, with the cause, if it is not a success."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=seconds) as reply:
        return reply.read().decode()


def get(url):
    """For polling: the reply's text, or nothing if it is late or not a success."""
    try:
        return fetch(url, 10)
    except OSError:
        return ""


def settled_page(scrape, check, wait):
    """The second of two pages in a row that pass. `wait` repeats a function until its result is true.

    A page's figures are read one after another, so the first that passes may have some from before the awaited change.
    """
    pages = []

    def passes():
        pages.append(scrape())
        return check(pages[-1])

    try:
        wait(lambda: passes() and passes())
    except AssertionError:
        print(pages[-1].text)
        raise
    return pages[-1]


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        self.names = {sample.name for sample in self.samples}
        identities = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(set(identities)) == len(identities), "a series appears twice"

    def find(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def by(self, label, name, **labels):
        found = self.find(name, **labels)
        values = {sample.labels[label]: sample.value for sample in found}
        assert len(values) == len(found), found
        return values

    def one(self, name, **labels):
        """Its value, or None if it is absent."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None
