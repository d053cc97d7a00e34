load("//tools/build:defs.bzl", "tandem_library")

# The backend for several ranks on each of several hosts: shm inside a host, and Gloo between them.
tandem_library(
    name = "hybrid",
    srcs = [
        "hosts.cc",
        "hosts.h",
        "hybrid.cc",
    ],
    hdrs = ["hybrid.h"],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:backend",
        "//c10d/gloo:network",
        "//c10d/shm",
        "//core",
    ],
)
