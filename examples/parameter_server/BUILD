load("//tools/build:defs.bzl", "tandem_binary")

tandem_binary(
    name = "parameter_server",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//autograd",
        "//autograd/ddp",
        "//autograd/distributed",
        "//c10d",
        "//c10d/rpc",
        "//core",
        "//core:program",
        "//examples/train:parts",
        "@com_google_absl//absl/flags:flag",
    ],
)
