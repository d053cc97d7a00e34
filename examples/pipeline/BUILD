load("//tools/build:defs.bzl", "tandem_binary")

tandem_binary(
    name = "pipeline",
    srcs = ["main.cc"],
    visibility = ["//tests:__subpackages__"],
    deps = [
        "//autograd",
        "//autograd/distributed",
        "//c10d:launch",
        "//c10d/rpc",
        "//core",
        "//core:program",
        "//examples/train:parts",
        "@com_google_absl//absl/flags:flag",
        "@nlohmann_json//:json",
    ],
)
