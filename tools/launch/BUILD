load("//tools/build:defs.bzl", "tandem_binary")

# Runs a program as this host's ranks of a job, as torchrun does.
tandem_binary(
    name = "launch",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:launch",
        "//core",
        "//core:program",
        "//core/os",
        "@com_google_absl//absl/flags:flag",
    ],
)
