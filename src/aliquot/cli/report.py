"""aliquot report"""

import csv
import sys
import time
from typing import TYPE_CHECKING

import click

from aliquot.cli.common import cluster_options, output_option, print_json, printable, warn
from aliquot.cli.history import PrometheusFlags, open_store, prices_option, prometheus_options
from aliquot.cli.reading import cluster_documents, live_option, paths_argument
from aliquot.model.errors import InputError
from aliquot.model.times import timestamp

if TYPE_CHECKING:
    from aliquot.chargeback.report import Report

_LONGEST_DAYS = 2 * 366
_BEGINS_A_FORMULA = ("=", "+", "-", "@")


@click.command()
@paths_argument
@click.option("--since", metavar="TIME", required=True, help="The period's start: a time, or how long ago, as 30d.")
@click.option("--until", metavar="TIME", help="Its end. Default: now.")
@click.option("--by", metavar="WHAT", default="namespace", help="queue, namespace, workload or label:KEY.")
@prices_option
@prometheus_options
@live_option
@output_option("csv")
@cluster_options
def report(
    paths: tuple[str, ...],
    since: str,
    until: str | None,
    by: str,
    prices: str | None,
    prometheus: PrometheusFlags,
    live: bool,
    output: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Give the card-hours granted, used and idle, and their cost. It only reads.

    A PATH holds replies of Prometheus, or objects from which pods' owners and labels are taken.
    """
    from aliquot.chargeback.owners import Owners
    from aliquot.chargeback.report import check_grouping, make_report
    from aliquot.history.files import SavedReplies
    from aliquot.history.options import moment
    from aliquot.history.prices import read_prices
    from aliquot.history.records import Period
    from aliquot.manifests.files.documents import read_documents

    check_grouping(by)
    now = time.time()
    period = Period(int(moment("--since", since, now)), int(moment("--until", until or "0", now)))
    if period.start >= period.end:
        raise InputError("--since must be before --until, which defaults to now")
    if period.end - period.start > _LONGEST_DAYS * 24 * 3600:
        raise InputError(f"the period from --since to --until is longer than the limit of {_LONGEST_DAYS} days")
    rates = read_prices(prices, warn) if prices else None
    saved = SavedReplies(warn, prometheus.selector())
    owners = Owners(
        [*(cluster_documents(kubeconfig, context) if live else ()), *read_documents(paths, warn, saved.take)]
    )
    with open_store(prometheus, saved) as store:
        result = make_report(store, period, by, owners, rates, warn)
    currency, start, end = rates.currency if rates else None, timestamp(period.start), timestamp(period.end)
    if output == "json":
        total = {field: value for field, value in result.total._asdict().items() if field != "name"}
        rows = [row._asdict() for row in result.rows]
        print_json({"since": start, "until": end, "by": by, "currency": currency, "rows": rows, "total": total})
    elif output == "csv":
        _print_csv(result, by, currency)
    else:
        _print_table(result, by, currency, f"Card-hours from {start} to {end}")


def _print_csv(result: "Report", by: str, currency: str | None) -> None:
    def text(cell: str) -> str:
        """Keep a spreadsheet from running a name as a formula."""
        return ("'" if cell.lstrip().startswith(_BEGINS_A_FORMULA) else "") + printable(cell)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([by, *result.total._fields[1:], "currency"])
    writer.writerows([text(row.name), *row[1:], text(currency or "")] for row in result.rows)


def _print_table(result: "Report", by: str, currency: str | None, title: str) -> None:
    from rich.text import Text

    from aliquot.cli.tables import print_lines, table

    header = [by.removeprefix("label:").upper(), "GRANTED", "USED", "IDLE"]
    header += [printable(f"COST ({currency})"), "IDLE COST"] if currency else []
    rows = [
        [row.name or "(none)", *("-" if each is None else f"{each:,.2f}" for each in row[1 : len(header)])]
        for row in (*result.rows, result.total._replace(name="(total)"))
    ]
    widths = [max(len(row[column]) for row in (header, *rows)) for column in range(1, len(header))]
    header, *rows = ([name, *map(str.rjust, figures, widths)] for name, *figures in (header, *rows))
    print_lines([Text(title), *table(header, rows)])
