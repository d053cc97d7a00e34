load("@rules_cc//cc:defs.bzl", "cc_binary")

# tests/install/run builds the same program outside Bazel, with pkg-config and with CMake.
cc_binary(
    name = "hello_c",
    srcs = ["hello.c"],
    copts = ["-std=c99"],
    deps = ["//capi"],
)
