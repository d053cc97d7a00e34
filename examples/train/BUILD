load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

tandem_binary(
    name = "train",
    srcs = ["main.cc"],
    visibility = ["//tests:__pkg__"],
    deps = [
        ":parts",
        "//allocator",
        "//autograd",
        "//autograd/ddp",
        "//c10d",
        "//core",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
    ],
)

tandem_library(
    name = "parts",
    srcs = [
        "fashion_mnist.cc",
        "report.cc",
    ],
    hdrs = [
        "fashion_mnist.h",
        "mlp.h",
        "progress_bar.h",
        "report.h",
    ],
    deps = [
        "//autograd",
        "//c10d",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/types:span",
        "@nlohmann_json//:json",
        "@zlib",
    ],
)
