load("//tools/build:defs.bzl", "tandem_library")

# The script `run` builds this source with CMake. Bazel only compiles it, for the linters.
tandem_library(
    name = "two_abseils",
    testonly = True,
    srcs = ["two_abseils.cc"],
    deps = [
        "//c10d",
        "//capi:header",
    ],
)
