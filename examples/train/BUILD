# This folder builds as it is in any workspace that depends on Tandem.

load("@rules_cc//cc:defs.bzl", "cc_binary")

cc_binary(
    name = "train",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/types:span",
        "@nlohmann_json//:json",
        "@tandem//allocator",
        "@tandem//autograd",
        "@tandem//autograd/ddp",
        "@tandem//c10d",
        "@tandem//core",
        "@tandem//core:program",
        "@zlib",
    ],
)
