load("//tools/build:defs.bzl", "tandem_binary")

# The consumer again, so that it is linted and compiled with warnings.
tandem_binary(
    name = "consumer",
    srcs = ["consumer.cc"],
    deps = [
        "//allocator",
        "//autograd",
        "//c10d",
    ],
)
