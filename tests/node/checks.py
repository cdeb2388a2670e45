"""What several cases ask of the agent's metrics and of `doctor`."""

from tests.node.pods import until
from tests.support.scrape import settled_page

NOT_ENFORCED = "aliquot_gpu_limit_not_enforced"
REFUSED = [["cuMemAlloc_v2", 2]]  # a workload's errors, when it is told that the card is out of memory


def scrape_until(node, check):
    return settled_page(node.scrape, check, until)


def doctor_says(node, *words, statuses=("failed",)):
    """Waits until `doctor` has such a finding with all these words. Returns its exit status."""

    def found():
        code, answer = node.aliquot("doctor")
        messages = [check["message"] for check in answer["checks"] if check["status"] in statuses]
        return [code] if any(all(word in message for word in words) for message in messages) else None

    return until(found, 60)[0]
