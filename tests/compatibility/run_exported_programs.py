"""Load and run every stored program, and save the results to the path in `sys.argv[1]`.

This runs in a new process, where only the import that docs/pytorch.md names has registered
operators.
"""

import sys

import torch

import impls.kinds.torch  # noqa: F401
from tests.compatibility import FIXTURE_DIRECTORY
from tests.compatibility.exported_models import PROGRAMS, differentiate_row_ops


def run_program(program):
    exported = torch.export.load(FIXTURE_DIRECTORY / "78e6e66" / program.file_name)
    [inputs], module = exported.example_inputs[0], exported.module()
    result = {
        "inputs": inputs,
        "outputs": module(inputs),
        "operators": [str(node.target) for node in exported.graph.nodes],
    }
    if (program.model_name, program.stage) == ("row_ops", "exported"):
        result["gradients"] = differentiate_row_ops(module, inputs)
    return result


def main():
    results = {program.file_name: run_program(program) for program in PROGRAMS}
    torch.save({"programs": results}, sys.argv[1])


if __name__ == "__main__":
    main()
