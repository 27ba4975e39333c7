"""The options that several commands share."""

import argparse
import re

from impls.bench.harness.workload import Shape
from impls.bench.implementations.references import split_reference


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*( ?x ?[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 64x1000")
    return tuple(map(int, text.split("x")))


def _parse_function_reference(text: str) -> str:
    if not all(split_reference(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form MODULE:FUNCTION")
    return text


def add_implementation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        metavar="NAME",
        help="only this backend or contrib.MODULE (repeatable)",
    )
    parser.add_argument(
        "--peers", action="store_true", help="add SciPy, PyTorch, jax.nn and ONNX Runtime"
    )
    parser.add_argument(
        "--candidate",
        action="append",
        default=[],
        type=_parse_function_reference,
        metavar="MODULE:FUNCTION",
        help="add a function of your own; MODULE may be a path (repeatable)",
    )
