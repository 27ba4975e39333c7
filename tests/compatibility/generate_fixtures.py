"""Write `fixtures/COMMIT/` with the `impls` package of a released commit.

    python -m tests.compatibility.generate_fixtures COMMIT

The fixtures stand for files that users hold, so never regenerate them to make a test pass.
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn.datasets import load_iris

import impls
from tests.compatibility import FIXTURE_DIRECTORY

REPOSITORY = Path(__file__).parents[2]


def fit_estimators():
    """Return each estimator with its training data, parameters and predictions."""
    X, y = load_iris(return_X_y=True)
    X, y = X[::10], y[::10]
    frame = pd.DataFrame(X, columns=list("abcd"))
    problems = {
        "multiclass": ({}, X, y),
        "binary": ({"C": 0.5, "class_weight": "balanced", "backend": "numpy"}, X, y == 2),
        "named_features": ({"fit_intercept": False}, frame, y.astype(str)),
    }
    if hasattr(impls.SoftmaxRegression, "sparsify"):
        problems |= {f"sparsified_{name}": problems[name] for name in ("multiclass", "binary")}
    records = {}
    for name, (options, features, labels) in problems.items():
        estimator = impls.SoftmaxRegression(**options).fit(features, labels)
        if name.startswith("sparsified"):
            estimator.sparsify()
        methods = ("decision_function", "predict", "predict_proba", "predict_log_proba")
        records[name] = {
            "estimator": estimator,
            "parameters": estimator.get_params(),
            "X": X,  # not the DataFrame, whose pickle would depend on the version of pandas
            "y": labels,
            "predictions": {method: getattr(estimator, method)(features) for method in methods},
        }
    return records


def write_pickles(directory):
    backends = {name: impls.backend(name) for name in ("python", "numpy", "numba", "jax")}
    names = [name for name in impls.__all__ if hasattr(impls.Backend, name)]
    contents = {
        "estimators": fit_estimators(),
        "backends": backends,
        "functions": {name: getattr(impls, name) for name in names},
        "backend_functions": {
            (backend_name, name): getattr(backend, name)
            for backend_name, backend in backends.items()
            for name in names
        },
    }
    for name, content in contents.items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(content))


def write_exported_programs(directory):
    import torch

    from tests.compatibility.exported_models import MODELS, PROGRAMS, make_inputs

    class Module(torch.nn.Module):
        def forward(self, inputs):
            return model.call(**inputs)

    for program in PROGRAMS:
        model = MODELS[program.model_name]
        inputs = make_inputs(getattr(torch, program.dtype_name), model.requires_grad)
        exported = torch.export.export(Module(), (inputs,))
        if program.stage == "decomposed":
            exported = exported.run_decompositions()
        for node in exported.graph.nodes:  # drop stack traces, which hold absolute paths
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        torch.export.save(exported, directory / program.file_name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--in-archive", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.in_archive:
        assert Path(impls.__file__).is_relative_to(Path.cwd()), impls.__file__
        output_directory = FIXTURE_DIRECTORY / arguments.commit
        output_directory.mkdir(parents=True, exist_ok=True)
        write_pickles(output_directory)
        if (Path.cwd() / "impls/kinds/torch").exists():
            write_exported_programs(output_directory)
        return
    archive = subprocess.check_output(["git", "archive", arguments.commit, "impls"], cwd=REPOSITORY)
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
        # `-m` puts the working directory, and so the archived package, first on `sys.path`.
        command = [sys.executable, "-m", __spec__.name, arguments.commit, "--in-archive"]
        environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
        subprocess.run(command, cwd=directory, env=environment, check=True)


if __name__ == "__main__":
    main()
