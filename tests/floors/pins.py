"""Prints each dependency of the package and three extras, pinned to the oldest version that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in project["dependencies"] + extras["server"] + extras["audio"] + extras["vision"]:
        if not re.match(r"[^;]*[>=]=", requirement):
            raise SystemExit(f"pyproject.toml gives {requirement} no floor. Add one with >=.")
        print(requirement.replace(">=", "==", 1) if re.match(r"[^;]*>=", requirement) else requirement)
