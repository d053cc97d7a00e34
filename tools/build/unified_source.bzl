"""Compiles the sources of a target as one translation unit.

Most of a file's compile time goes to the headers of Abseil and the standard library, so this takes
about half as long. It also lets the compiler inline across a library's files. In return, the names
in their anonymous namespaces must differ.
"""

load("@rules_cc//cc:defs.bzl", "cc_library")

_INCLUDE = '#include "%s"  // NOLINT(bugprone-suspicious-include)\\n'

def unify(name, srcs, apart = []):
    """Generates one source that includes all the sources of a target.

    Args:
      name: the target's name.
      srcs: the target's sources and private headers.
      apart: sources to leave as they are.

    Returns:
      The `srcs` that the target should have instead, and the dependencies to add to it.
    """
    joined = [source for source in srcs if source.endswith(".cc") and source not in apart]
    if len(joined) < 2:
        return srcs, []

    # Clang's analyzer looks into the included files only under such a name.
    unified = name + ".UnifiedSource.cc"
    paths = [native.package_name() + "/" + source for source in joined]
    native.genrule(
        name = name + "_unify",
        outs = [unified],
        cmd = "printf '{}' {} >$@".format(_INCLUDE, " ".join(paths)),
        visibility = ["//visibility:private"],
    )
    cc_library(name = name + "_sources", textual_hdrs = joined, visibility = ["//visibility:private"])
    return [source for source in srcs if source not in joined] + [unified], [name + "_sources"]
