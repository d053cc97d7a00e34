load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_binary(
    name = "consumer",
    srcs = ["consumer.cc"],
    deps = [
        "@tandem//allocator",
        "@tandem//autograd",
        "@tandem//c10d",
    ],
)

cc_library(
    name = "trespasser",
    deps = ["@tandem//c10d:scheduler"],
)
