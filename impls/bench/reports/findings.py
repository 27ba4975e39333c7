"""The table of `check`, and the files that hold its failing inputs."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...testing.checks.runner import CheckReport
from .formatting import Table


def tabulate_findings(name: str, report: CheckReport) -> Table:
    dtypes = list(dict.fromkeys(finding.dtype for finding in report.findings))
    statuses: dict[str, dict[str, str]] = {}
    for finding in report.findings:
        statuses.setdefault(finding.check_name, {})[finding.dtype] = finding.status
    rows = [
        [check_name, *(cells.get(dtype, "") for dtype in dtypes)]
        for check_name, cells in statuses.items()
    ]
    return Table(
        f"{name}, as {report.op}", ["", *dtypes], rows, text_columns=range(len(dtypes) + 1)
    )


def save_failing_inputs(report: CheckReport, directory: Path) -> Iterator[Path]:
    """Write the arguments of each failure that has an example, and yield each file's path."""
    for finding in report.findings:
        if finding.example:
            case = finding.example.case
            path = directory / f"{report.op}-{finding.check_name}-{finding.dtype}.npz".replace(
                " ", "-"
            )
            arguments = case.get_named_inputs()
            arguments["axis"] = case.axis
            # The format has no bfloat16, whose values are exact in float32.
            for name, value in arguments.items():
                if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
                    arguments[name] = value.astype(np.float32)
            np.savez(path, **arguments)
            yield path
