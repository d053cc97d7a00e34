load("//tools/build:defs.bzl", "tandem_binary")

# Times RPCs and a distributed backward pass between two processes.
tandem_binary(
    name = "rpc_bench",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//autograd:variable",
        "//autograd/distributed",
        "//c10d:launch",
        "//c10d/rpc",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/functional:function_ref",
    ],
)
