load("//tools/build:defs.bzl", "tandem_binary")

tandem_binary(
    name = "launch",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d:launch",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
    ],
)
