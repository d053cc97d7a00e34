load("//tools/build:defs.bzl", "tandem_test")

# Tests of RPC and distributed autograd. In most, the test's process is worker 0, and the other
# workers are child processes.
tandem_test(
    name = "rpc_test",
    srcs = glob(
        [
            "**/*.cc",
            "**/*.h",
        ],
        exclude = ["exhaustion_test.cc"],
    ),
    deps = [
        "//allocator",
        "//autograd:testing",
        "//autograd/ddp",
        "//autograd/distributed",
        "//autograd/distributed:distributed_private",
        "//c10d/algorithms:topology",
        "//c10d/rpc",
        "//c10d/store",
        "//core/os",
        "//tests/harness",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings",
    ],
)

# Runs agents short of memory, threads and descriptors, of which the sanitizers need their own.
tandem_test(
    name = "exhaustion_test",
    srcs = ["exhaustion_test.cc"],
    tags = ["unsanitized"],
    deps = [
        "//c10d/rpc",
        "//tests/harness",
    ],
)
