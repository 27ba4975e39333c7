"""Query git about the measured commits."""

import subprocess
from collections.abc import Iterable


def _run_git(*arguments: str) -> str:
    """Return git's output, which is empty if it fails, as it does outside a repository."""
    process = subprocess.run(["git", *arguments], capture_output=True, text=True, errors="replace")
    return process.stdout.strip()


def resolve_commit(name: str) -> str | None:
    options = ["--verify", "--quiet", "--end-of-options"]
    return _run_git("rev-parse", *options, f"{name}^{{commit}}") or None


def is_shallow_clone() -> bool:
    return _run_git("rev-parse", "--is-shallow-repository") == "true"


def get_subjects(commits: Iterable[str]) -> dict[str, str]:
    """Return the subject by hash of the known `commits` and their ancestors, parents first."""
    options = ["--topo-order", "--reverse", "--ignore-missing", "--format=%H %s"]
    lines = _run_git("log", *options, "--end-of-options", *commits, "--").splitlines()
    return {line.partition(" ")[0]: line.partition(" ")[2] for line in lines}
