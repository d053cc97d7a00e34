load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# An example of a user's own backend. It depends only on public targets.
tandem_library(
    name = "store_backend",
    srcs = ["store_backend.cc"],
    hdrs = ["store_backend.h"],
    deps = [
        "//c10d:backend",
        "//core",
        "//core/kernels",
    ],
)

# Runs Tandem's conformance suite on the example backend.
tandem_test(
    name = "store_backend_test",
    srcs = ["store_backend_test.cc"],
    # The sanitizers run this suite on Tandem's own backends.
    tags = ["unsanitized"],
    deps = [
        ":store_backend",
        "//tests/conformance",
    ],
)
