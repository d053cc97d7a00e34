"""How the extension module is compiled. setup.py and lint.py both use it."""

import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parents[3]
NATIVE = ROOT / "integrations" / "pytorch" / "native"


def write_unified_source(folder: Path) -> Path:
    """Writes one source that includes all the extension's, and returns its path.

    PyTorch's headers take most of a minute to compile, so they are compiled once.
    """
    source = folder / "native.UnifiedSource.cc"
    source.write_text(
        "".join(
            f'#include "tandem/{path.relative_to(ROOT)}"  // NOLINT(bugprone-suspicious-include)\n'
            for path in sorted(NATIVE.rglob("*.cc"))
        )
    )
    return source


def compiler_flags(folder: Path) -> list[str]:
    """Returns the flags for that source. It links Tandem's headers into `folder`, under the names
    by which they are included."""
    headers = folder / "include" / "tandem"
    headers.mkdir(parents=True)
    (headers / "tandem.h").symlink_to(ROOT / "capi" / "tandem.h")
    (headers / "integrations").symlink_to(ROOT / "integrations")
    others = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    return [
        "-std=c++20",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        f"-I{headers.parent}",
        *(f"-isystem{path}" for path in others),
    ]
