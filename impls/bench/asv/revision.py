"""One side of a gate: a commit, installed in one of asv's environments."""

import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asv import config, console, environment, repo, util

from .install import OVERRIDES_VARIABLE
from .stored import Run, find_run


class Revision(NamedTuple):
    commit: str
    overrides: str | None = None
    """Requirements to add to the commit's. Each string, even "", selects a separate environment."""

    def _read_config(self) -> dict[str, Any]:
        """Return asv.conf.json with absolute paths, so that it works from another directory."""
        settings = json.loads(Path("asv.conf.json").read_bytes())
        for key in ("repo", "benchmark_dir", "env_dir"):
            settings[key] = str(Path(settings[key]).resolve())
        checkout = shlex.quote(str(Path.cwd()))
        settings["install_command"] = [
            command.replace("{conf_dir}", checkout) for command in settings["install_command"]
        ]
        if self.overrides is not None:
            settings["matrix"].setdefault("env", {})[OVERRIDES_VARIABLE] = [self.overrides]
        return settings

    def install(self) -> str:
        """Install the commit, and return the path of the environment's Python."""
        settings = config.Config.from_json(self._read_config())
        try:
            virtualenv = next(iter(environment.get_environments(settings, None)))
            virtualenv.create()
            virtualenv.install_project(settings, repo.get_repo(settings), self.commit)
        except (util.ProcessError, util.UserError) as error:
            description = " with ".join(filter(None, [self.commit[:8], self.overrides]))
            raise ValueError(f"{description} could not be installed") from error
        finally:
            console.log.flush()
        return virtualenv.find_executable("python")

    def measure(self, patterns: Sequence[str]) -> Run:
        """Run asv with a temporary results directory, so that stored results stay untouched."""
        self.install()
        with tempfile.TemporaryDirectory() as directory:
            config_path = Path(directory, "asv.conf.json")
            config_path.write_text(json.dumps(self._read_config() | {"results_dir": directory}))
            options = [f"--config={config_path}", "--show-stderr"]
            options += [f"--bench={pattern}" for pattern in patterns]
            # asv's exit status is ignored: a failed benchmark is judged like any other result.
            subprocess.run([sys.executable, "-m", "asv", "run", f"{self.commit}^!", *options])
            try:
                return find_run(Path(directory), self.commit)
            except ValueError:
                raise ValueError(f"asv could not measure {self.commit[:8]}") from None
