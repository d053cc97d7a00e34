"""Builds //tools/collective_bench as it was at an earlier commit, for comparison."""

import shutil
import sys
import tempfile
from pathlib import Path

from measuring import programs


def collective_bench_at(commit: str) -> Path | None:
    """Returns the program, which is kept in the cache folder, or None if git lacks `commit`."""
    script = 'source tools/setup.sh && mkdir -p "$TANDEM_CACHE" && echo "$TANDEM_CACHE"'
    cache = Path(programs.run(["bash", "-c", script]).strip())
    program = cache / f"collective_bench-{commit}"
    if program.exists():
        return program
    try:
        programs.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"])
    except (programs.CompareError, FileNotFoundError):
        return None

    print(f"building collective_bench of {commit}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix=f"source-{commit}-", dir=cache) as folder:
        source = Path(folder)
        programs.run(["git", "archive", f"--output={source}/source.tar", commit])
        programs.run(["tar", "-xf", source / "source.tar", "-C", source])
        bazel: programs.Command = ["env", "-C", source, "tools/bazel"]
        try:
            target = "//tools/collective_bench"
            programs.run([*bazel, "build", *programs.QUIET_BUILD, target], quiet=False)
            # Copy and then rename, so that an interruption cannot leave half a program.
            shutil.copy(source / "bazel-bin/tools/collective_bench/collective_bench", source)
            (source / "collective_bench").rename(program)
        finally:
            programs.run([*bazel, "clean", "--expunge"])  # This also stops Bazel's server.
    return program
