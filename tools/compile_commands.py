#!/usr/bin/env python3
"""Writes compile_commands.json at the root of the checkout, for clangd and the like."""

import argparse
import json
import os
import re
import subprocess
from pathlib import Path


def files_of(root: Path, source: str) -> list[str]:
    """The files that a compiler reads as `source`: see build/unified_source.bzl."""
    if not source.endswith(".UnifiedSource.cc"):
        return [source]
    return re.findall(r'#include "(.*)"', (root / source).read_text())


def main() -> None:
    argparse.ArgumentParser(prog="compile_commands", description=__doc__).parse_args()
    root = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY") or Path(__file__).resolve().parents[1])

    def bazel(*arguments: str) -> str:
        return subprocess.check_output([root / "tools/bazel", *arguments], cwd=root, text=True)

    # This makes the folders of headers that the commands name.
    bazel("build", "--output_groups=compilation_prerequisites_INTERNAL_", "//...")
    graph = json.loads(bazel("aquery", "--output=jsonproto", "mnemonic(CppCompile, //...)"))
    commands = {}
    for action in graph["actions"]:
        # Only g++ knows the flag that is left out.
        arguments = [
            each for each in action["arguments"] if each != "-fno-canonical-system-headers"
        ]
        source = arguments[arguments.index("-c") + 1]
        for file in files_of(root, source):
            own = [file if each == source else each for each in arguments]
            commands[file] = {"directory": str(root), "file": file, "arguments": own}
    database = root / "compile_commands.json"
    database.write_text(json.dumps(list(commands.values()), indent=1))
    print(f"wrote {len(commands)} commands to {database}")


if __name__ == "__main__":
    main()
