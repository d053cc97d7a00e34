load("//tools/build:defs.bzl", "tandem_library", "tandem_test")

# A backend of one's own, from public targets alone.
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

# Tandem's own conformance suite, run on it.
tandem_test(
    name = "store_backend_test",
    srcs = ["store_backend_test.cc"],
    deps = [
        ":store_backend",
        "//tests/conformance",
    ],
)
