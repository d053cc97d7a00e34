load("@rules_cc//cc:defs.bzl", "cc_binary")
load("@tandem//tests/harness:defs.bzl", "tandem_distributed_test")

cc_binary(
    name = "hello",
    srcs = ["hello.cc"],
    visibility = ["//visibility:public"],
    deps = ["@tandem//c10d"],
)

tandem_distributed_test(
    name = "sum_test",
    size = "small",
    srcs = ["sum_test.cc"],
    backends = [
        "gloo",
        "shm",
    ],
    world_size = [
        2,
        3,
    ],
)
