"""The outcome of one of `check`'s tests."""

from typing import TypedDict


class Finding(TypedDict):
    """A measured value against its upper limit, with a sentence that states it."""

    name: str
    passed: bool
    value: float
    limit: float
    detail: str


def finding(name: str, value: float, limit: float, detail: str) -> Finding:
    """Record a test. A value of NaN fails."""
    return Finding(name=name, passed=value <= limit, value=value, limit=limit, detail=detail)
