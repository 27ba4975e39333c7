"""Write and read reports as JSON. A report that passes validation can be rendered and saved."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import msgspec

from .results import Report

FORMAT = 1

_OPTIONAL_KEYS = ("calls", "programs", "probes", "example", "page_faults", "working_bytes", "load")
"""Added to format 1 after its first release, and written only when they have a value."""


@dataclass
class _Header:
    format: int


def serialize_report(report: Report) -> str:
    def drop_empty_optional_keys(items: list[tuple[str, object]]) -> dict[str, object]:
        return {
            key: value
            for key, value in items
            if key not in _OPTIONAL_KEYS or value not in (None, [])
        }

    data = {"format": FORMAT, **asdict(report, dict_factory=drop_empty_optional_keys)}
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


@contextmanager
def wrap_parse_errors(path: Path, description: str) -> Iterator[None]:
    """Add `path` to a parsing error. msgspec's message already names the field."""
    try:
        yield
    except RecursionError:
        raise ValueError(f"{path} is not {description}: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is not {description}: {error}") from error


def parse_report(data: dict[str, object]) -> Report:
    """Validate plain dicts and lists against the schema, and convert them."""
    for section in fields(Report):
        if section.name not in data and section.name not in _OPTIONAL_KEYS:
            raise ValueError(f"the key {section.name!r} is missing")
    return msgspec.convert(data, Report)


def read_report(path: Path) -> Report:
    with wrap_parse_errors(path, "a valid report"):
        data = json.loads(path.read_bytes())
        if (file_format := msgspec.convert(data, _Header).format) != FORMAT:
            raise ValueError(f"its format is {file_format}, and this release reads {FORMAT}")
        report = parse_report(data)
    # The first release saved a candidate that failed an overflow probe with the status "ok".
    report.mark_overflow_failures(report.overflow)
    return report
