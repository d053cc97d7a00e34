load("//tools/build:defs.bzl", "tandem_library")

# The default backend for ranks on several hosts. It needs no other library.
tandem_library(
    name = "tcp",
    srcs = ["tcp.cc"],
    hdrs = ["tcp.h"],
    implementation_deps = [
        "//c10d/net:backend",
        "//c10d/net:transport",
    ],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)
