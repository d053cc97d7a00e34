load("//tools/build:defs.bzl", "tandem_binary")

tandem_binary(
    name = "resilient_train",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//autograd",
        "//autograd/ddp:elastic_trainer",
        "//c10d",
        "//core",
        "//core:program",
        "//examples/train:parts",
        "@com_google_absl//absl/flags:flag",
    ],
)
