load("//tools/build:defs.bzl", "tandem_test")

# Tests of RPC and distributed autograd. In most, the test's process is worker 0, and the other
# workers are child processes.
tandem_test(
    name = "rpc_test",
    srcs = glob([
        "**/*.cc",
        "**/*.h",
    ]),
    deps = [
        "//allocator",
        "//autograd:testing",
        "//autograd/ddp",
        "//autograd/distributed",
        "//c10d/rpc",
        "//c10d/store",
        "//core/os",
        "//tests/harness",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings",
    ],
)
