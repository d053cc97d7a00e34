"""Refuses to load the extension into a PyTorch that it was not compiled against.

PyTorch's C++ interface changes with every release, so that would fail with a missing symbol at
best, and corrupt memory at worst. Importing this module makes the check.
"""

from importlib.resources import files

import torch


def _release(version: str) -> str:
    """Returns `version` without its label, such as +cpu, which the interface does not depend on."""
    return version.partition("+")[0]


_built_for = (files("tandem") / "torch" / "built_for.txt").read_text().strip()
if _release(_built_for) != _release(torch.__version__):
    raise ImportError(
        f"tandem was built for PyTorch {_built_for}, but PyTorch {torch.__version__} is running. "
        "Build it again in this environment, from Tandem's checkout or git URL: "
        "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps ."
    )
