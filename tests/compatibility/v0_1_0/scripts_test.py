#!/usr/bin/env python3
"""Checks that the scripts in tools/ keep the options and variables of release 0.1.0.

Their real work installs packages and takes minutes, so this only asks them for help.
"""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

# The scripts are no Bazel targets, so they are found through the link to this file.
ROOT = Path(__file__).resolve().parents[3]

# The words that each script's help must hold.
HELP = {
    "compare": [
        *["--rounds", "--chart"],
        *["allreduce", "collectives", "crowded", "bfloat16", "gloo", "train", "store"],
        *["creation", "allocator", "engine", "rpc", "idle"],
    ],
    "fuzz": ["tools/fuzz"],
    "lint": ["--fix"],
    "release": ["FOLDER"],
}


def run_script(name: str, argument: str, **variables: str) -> str:
    """Runs a script, which must succeed, and returns its output. It installs nothing."""
    environment = {"PATH": os.environ["PATH"], "TANDEM_SKIP_PACKAGES": "1", **variables}
    command = [str(ROOT / "tools" / name), argument]
    return subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=60)


class ScriptsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.home = self.enterContext(tempfile.TemporaryDirectory())

    def test_help_names_the_released_options(self) -> None:
        for name, words in HELP.items():
            found = re.findall(r"[\w/-]+", run_script(name, "--help", HOME=self.home))
            self.assertEqual([word for word in words if word not in found], [], name)

    def test_variables_choose_bazel_and_the_cache(self) -> None:
        for variable, value, cache in [
            ("TANDEM_CACHE", f"{self.home}/own", "own"),
            ("XDG_CACHE_HOME", f"{self.home}/xdg", "xdg/tandem"),
            ("HOME", self.home, ".cache/tandem"),
        ]:
            # With echo in Bazel's place, the script prints the arguments that it would pass.
            variables = {"HOME": self.home, "BAZEL_REAL": "echo", variable: value}
            self.assertTrue(run_script("bazel", "version", **variables).endswith(" version\n"))
            self.assertTrue(Path(self.home, cache).is_dir(), variable)


if __name__ == "__main__":
    unittest.main(verbosity=2)
