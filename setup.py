"""Builds the Python package in integrations/pytorch. pyproject.toml has the rest of its metadata.

Bazel builds libtandem.so. The extension module is then compiled against the PyTorch of the
environment that pip runs in, and finds that library beside itself.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup

try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension
except ImportError as error:
    sys.exit(
        f"tandem is compiled against your PyTorch, which pip's build cannot import ({error}). "
        "Install PyTorch first, and then pass --no-build-isolation to pip."
    )

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "integrations" / "pytorch" / "build_support"))
import extension_build  # noqa: E402

VERSION = "0.1.0"
LIBRARY = "libtandem.so.1"


def build_library(scratch: Path) -> Path:
    """Builds libtandem.so, and returns its path. It leaves no Bazel server running, and nothing
    outside `scratch` but entries in Tandem's cache."""
    startup = ["--batch", f"--output_base={scratch / 'bazel'}"]
    build = [
        "build",
        "--noshow_progress",
        f"--symlink_prefix={scratch}/bazel-",
        f"//capi:{LIBRARY}",
    ]
    subprocess.run(
        [str(ROOT / "tools" / "bazel"), *startup, *build],
        cwd=ROOT,
        env=os.environ | {"TANDEM_ONLY_C_ABI": "1"},
        check=True,
    )
    return scratch / "bazel-bin" / "capi" / LIBRARY


def third_party_notices() -> str:
    """Returns the notices of the code in libtandem.so, and of the headers in the extension."""
    script = ROOT / "tools" / "install" / "third_party_notices"
    notices = subprocess.run([script], check=True, stdout=subprocess.PIPE, text=True).stdout
    # PyTorch's wheels hold pybind11 and its licence. With conda, it is a package of its own.
    for package in importlib.metadata.distributions():
        if package.name in ("torch", "pybind11"):
            notices += f"======== {package.name} {package.version}\n"
            for file in package.files or []:
                is_metadata = file.parts[0].endswith(".dist-info")
                if is_metadata and file.name.startswith(("LICENSE", "NOTICE")):
                    notices += file.read_text(encoding="utf-8") + "\n"
    return notices


class BuildPackage(BuildExtension):  # type: ignore[misc]
    """Compiles the extension, and puts the library and the notes on the build beside it."""

    def run(self) -> None:
        (extension,) = self.extensions
        package = Path(self.get_ext_fullpath(extension.name)).parent
        package.mkdir(parents=True, exist_ok=True)
        scratch = Path(self.build_temp)
        scratch.mkdir(parents=True, exist_ok=True)
        (package / LIBRARY).write_bytes(build_library(scratch).read_bytes())
        (package / "built_for.txt").write_text(f"{torch.__version__}\n")
        (package / "THIRD_PARTY_NOTICES").write_text(third_party_notices(), encoding="utf-8")

        extension.sources = [str(extension_build.write_unified_source(scratch))]
        extension.include_dirs = []
        extension.extra_compile_args += extension_build.compiler_flags(scratch)
        extension.extra_objects = [str(package / LIBRARY)]
        super().run()


# Building in a new folder each time keeps out objects that were compiled for another PyTorch.
with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
    setup(
        # The label tells wheels for different releases of PyTorch apart.
        version=f"{VERSION}+torch{torch.__version__.partition('+')[0]}",
        ext_modules=[
            CppExtension(
                "tandem.torch._native",
                sources=[],
                extra_compile_args=["-O2", "-g0", "-fvisibility=hidden"],
                extra_link_args=["-Wl,-rpath,$ORIGIN", "-Wl,--strip-all"],
            )
        ],
        cmdclass={"build_ext": BuildPackage.with_options(use_ninja=False)},
        options={"build": {"build_base": folder}, "egg_info": {"egg_base": folder}},
    )
