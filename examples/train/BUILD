# This folder builds as it is in any workspace that depends on Tandem.

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")

cc_binary(
    name = "train",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":parts",
        "@com_google_absl//absl/flags:flag",
        "@tandem//allocator",
        "@tandem//autograd",
        "@tandem//autograd/ddp",
        "@tandem//c10d",
        "@tandem//core",
        "@tandem//core:program",
    ],
)

# The data, the model and the report.
cc_library(
    name = "parts",
    srcs = glob(
        ["*.cc"],
        exclude = ["main.cc"],
    ),
    hdrs = glob(["*.h"]),
    linkstatic = True,
    visibility = ["//examples:__subpackages__"],
    deps = [
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/types:span",
        "@nlohmann_json//:json",
        "@tandem//autograd",
        "@tandem//c10d",
        "@tandem//core",
        "@zlib",
    ],
)
