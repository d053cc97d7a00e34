"""Checks the extension's source with the clang-tidy that is named, and with g++'s warnings.

tools/lint runs it. A user's own build does not treat warnings as errors.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import extension_build


def main(clang_tidy: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        source = str(extension_build.write_unified_source(Path(scratch)))
        flags = extension_build.compiler_flags(Path(scratch))
        machine = subprocess.check_output(["g++", "-dumpmachine"], text=True).strip()
        compiler = ["g++", "-fsyntax-only", "-Werror", "-Wshadow=local", *flags, source]
        linter = [
            *(clang_tidy, "--quiet", f"--config-file={extension_build.ROOT / '.clang-tidy'}"),
            *("--header-filter=/integrations/pytorch/native/", source, "--", *flags),
            # These are the settings of tools/build/clang_tidy.bzl.
            *("--sysroot=/", "--gcc-toolchain=/usr", f"--target={machine}"),
            *("-Xclang", "-analyzer-config", "-Xclang", "mode=shallow,max-nodes=20000"),
        ]
        checks = [subprocess.Popen(command) for command in (compiler, linter)]
        return int(any([check.wait() != 0 for check in checks]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
