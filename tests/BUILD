load("//tools/build:defs.bzl", "tandem_test")

# Scenarios with ranks as real processes.
tandem_test(
    name = "distributed_test",
    srcs = [
        "backend_test.cc",
        "collectives_test.cc",
        "failure_test.cc",
        "groups_test.cc",
        "harness_test.cc",
        "regroup_test.cc",
        "rendezvous_test.cc",
    ],
    deps = [
        "//allocator",
        "//c10d/shm",
        "//tests/harness:command",
        "@nlohmann_json//:json",
    ],
)

# The programs, run as their users run them.
tandem_test(
    name = "programs_test",
    srcs = [
        "launch_test.cc",
        "train_test.cc",
    ],
    data = [
        "//examples/own_arrays",
        "//examples/parameter_server",
        "//examples/pipeline",
        "//examples/resilient_train",
        "//examples/train",
        "//tools/collective_bench",
        "//tools/launch",
        "//tools/rpc_bench",
        "//tools/store_server",
    ],
    deps = [
        "//tests/harness:command",
        "@com_google_absl//absl/strings",
        "@nlohmann_json//:json",
    ],
)
