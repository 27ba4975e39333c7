"""The `softmax-impls` command. It parses arguments and prints; `impls.bench` does the work."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from impls.bench.reports.console import configure_stdout


def _build_parser() -> argparse.ArgumentParser:
    # These imports are slow, so they run after `main` has set up SIGINT.
    from impls.bench.harness.machine import get_installed_versions
    from impls.cli import check, compare, overflow, report, show

    parser = argparse.ArgumentParser(
        prog="softmax-impls", description="Compare implementations of softmax."
    )
    versions = [f"{package} {version}" for package, version in get_installed_versions().items()]
    parser.add_argument("--version", action="version", version=", ".join(versions))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (compare, check, show, overflow, report):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run_command)
    return parser


def _escape_negative_number(argument: str) -> str:
    """Prefix a space, so that argparse does not take -inf or -1e3 for an option."""
    is_number = argument.startswith("-") and not argument.startswith(("--", "-h"))
    return f" {argument}" if is_number else argument


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["show"]:
        arguments = list(map(_escape_negative_number, arguments))
    configure_stdout()
    # KeyboardInterrupt would wait for a running kernel, and a finalizer could swallow it.
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        options = _build_parser().parse_args(arguments)
        return options.run_command(options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print("softmax-impls: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    finally:
        signal.signal(signal.SIGINT, previous_handler)
