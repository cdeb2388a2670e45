"""The interface that each way of asking for a GPU implements."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct

from aliquot.manifests.api import corev1
from aliquot.manifests.core.containers import Container
from aliquot.model.cards import MAX_CARD_MIB, MAX_CARDS_PER_NODE, Card, CardUse, GpuRequest, Share
from aliquot.model.pods import Placement, Pod, Shape

Requests = dict[str, GpuRequest]  # by container, in spec order


class Resource(Struct, frozen=True):
    """A resource name in a container's limits."""

    name: str  # one that ends in `*` stands for all that begin so
    asks: bool = True  # an amount of it alone makes a GPU pod, which the chart's gpu-pod.cel must match
    advertised: bool = False  # by a device plugin; the kubelet counts no other
    sizes_slice: bool = False  # it sets the memory of a slice, so `why` removes it to try whole cards
    # Turns what is written into the amount that `why` may lower. None if it is no amount.
    as_amount: Callable[[int], int] | None = int


class Dialect(Struct, frozen=True):
    """The keys of one way of asking for a GPU, and how they are read and written. `registry.DIALECTS` lists them.

    A reader that takes `problems` appends to it and goes on. The others may raise Malformed.
    """

    resources: tuple[Resource, ...] = ()
    # Pod annotations that ask for a GPU, each with the number of steps to 1 in which `why` may lower it.
    request_annotations: Mapping[str, int] = {}
    constraint_annotations: tuple[str, ...] = ()  # those that can keep a pod off cards; `why` tries without each
    other_annotations: tuple[str, ...] = ()  # all others that it reads, on pods or nodes
    labels: tuple[str, ...] = ()  # those that it reads

    # What each container asks for, from the containers and the pod's annotations.
    read_requests: Callable[[Sequence[Container], Mapping[str, str], list[str]], Requests] | None = None
    asks_by: str = ""  # names it in the message for a container that also asks in an earlier dialect
    # Applies the annotations of a pod that has one of this dialect's.
    constrain: Callable[[Shape, Mapping[str, str]], Shape] | None = None
    # Adds a request that is not for cards of the pod's own node.
    amend_pod: Callable[[Pod, corev1.Pod, Sequence[Container], list[str]], Pod] | None = None

    # The cards that a bound pod was given. Empty if this dialect recorded none.
    read_allocation: Callable[[corev1.Meta, Sequence[Container], Requests], list[CardUse]] | None = None
    write_allocation: Callable[[Placement], dict[str, str]] | None = None  # annotations for the Binding
    allocation_annotation: str = ""  # if set, `read_allocation` is called only for a pod that has it
    # What else schedulers and agents write on a pod. A saved manifest brings these along, and the webhook removes them.
    written_annotations: tuple[str, ...] = ()
    is_written_label: Callable[[str], bool] | None = None
    # Whether a pod only holds a card for others, and so is dropped when they are placed afresh.
    is_placeholder: Callable[[corev1.Meta], bool] | None = None

    # A node's cards, from its metadata and allocatable. None leaves them to a later dialect.
    read_cards: Callable[[corev1.Meta, Mapping[str, int]], tuple[Card, ...] | None] | None = None
    cards_annotation: str = ""  # if set, `read_cards` is called only for a node that has it, and cards need UUIDs

    @property
    def annotations(self) -> tuple[str, ...]:
        """All that it reads."""
        stored = filter(None, (self.cards_annotation, self.allocation_annotation))
        return (*self.request_annotations, *self.constraint_annotations, *self.other_annotations, *stored)


def with_unrecorded(uses: list[CardUse], requests: Requests) -> list[CardUse]:
    """Add a use of an unknown card for each card that a container asked for and `uses` lacks."""
    recorded = [use.container for use in uses]
    for name, request in requests.items():
        if (missing := min(request.count, MAX_CARDS_PER_NODE) - recorded.count(name)) > 0:
            asked = request.share
            share = Share(min(asked.memory_mib, MAX_CARD_MIB), asked.portion, asked.cores, asked.profile)
            uses = uses + [CardUse(name, share, request.phase)] * missing
    return uses
