"""The type of a table of messages."""

from collections.abc import Callable
from typing import Any, TypeVar

from aliquot.model.pods import Pod
from aliquot.model.unschedulable import Reason, Unschedulable

Messages = dict[tuple[type[Unschedulable], Reason], Callable[[Pod, Any], str]]
_Record = TypeVar("_Record", bound=Unschedulable)


def messages_of(record: type[_Record], messages: dict[Reason, Callable[[Pod, _Record], str]]) -> Messages:
    """Key the messages by the record too, and have mypy check that each reads only that record's fields."""
    return {(record, reason): message for reason, message in messages.items()}
