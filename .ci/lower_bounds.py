"""Prints pip constraints that hold each dependency in pyproject.toml at its lower bound."""

import re
import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if bound := re.match(r"([\w.-]+)[^;]*?[>~]=\s*([\w.]+)[^;]*(;.*)?", requirement):
        print("{}=={}{}".format(*bound.groups("")))
