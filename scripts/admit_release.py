"""Lets `patch` switch the code of the installed transformers and diffusers, if its tests pass on them.

Read what has changed in the classes that the rules name first: a test sees only what it exercises.
Further arguments go to pytest.
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from torchweld._patch.likeness import fingerprint
from torchweld._patch.rule import TESTED, TESTED_FILE, class_at
from torchweld._patch.switch import RULES_BY_LIBRARY


def add_installed(library: str) -> None:
    releases = {*TESTED["releases"].get(library, []), importlib.import_module(library).__version__}
    TESTED["releases"][library] = sorted(releases, key=Version)
    for exemplar in (path for rule in RULES_BY_LIBRARY[library] for path in rule.exemplars):
        if (code := fingerprint(class_at(exemplar))) is None:
            raise SystemExit(f"{exemplar} reaches code outside the known libraries")
        TESTED["code"][exemplar] = sorted({*TESTED["code"].get(exemplar, []), code})


def main() -> None:
    before, passed = TESTED_FILE.read_text(), False
    add_installed("transformers")
    add_installed("diffusers")
    try:
        TESTED_FILE.write_text(json.dumps(TESTED, indent=1, sort_keys=True) + "\n")
        command = [sys.executable, "-m", "pytest", "--quiet", "tests/patch", *sys.argv[1:]]
        passed = subprocess.run(command, cwd=Path(__file__).resolve().parents[1]).returncode == 0
    finally:
        if not passed:
            TESTED_FILE.write_text(before)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
