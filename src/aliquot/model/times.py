"""Times in the model are Unix seconds. These convert them, and read no clock."""

from datetime import UTC, datetime


def seconds(moment: datetime) -> float:
    """A time with no zone is in UTC."""
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def timestamp(unix_seconds: float) -> str:
    """As Kubernetes writes one."""
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
