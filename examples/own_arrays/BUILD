load("@rules_cc//cc:defs.bzl", "cc_binary")

# The engine, driving an array type that is not Tandem's.
cc_binary(
    name = "own_arrays",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "@tandem//autograd/engine",
        "@tandem//core",
        "@tandem//core:program",
    ],
)
