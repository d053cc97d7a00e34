load("//tools/build:defs.bzl", "tandem_library")

# The backend for several ranks on each of several hosts: shm within a host, and Gloo between hosts.
tandem_library(
    name = "hybrid",
    srcs = [
        "hybrid.cc",
        "topology/hosts.cc",
        "topology/hosts.h",
    ],
    hdrs = ["hybrid.h"],
    implementation_deps = [
        "//c10d/gloo:network",
        "//core",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:backend",
        "//c10d/shm",
    ],
)
