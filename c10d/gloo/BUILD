load("//tools/build:defs.bzl", "tandem_library")

# The backend for ranks on several hosts.
tandem_library(
    name = "gloo",
    srcs = ["gloo.cc"],
    hdrs = ["gloo.h"],
    implementation_deps = [":network"],
    visibility = ["//visibility:public"],
    deps = ["//c10d:backend"],
)

tandem_library(
    name = "network",
    srcs = [
        "backend/collectives.cc",
        "backend/network.cc",
        "backend/transport.cc",
    ],
    hdrs = [
        "backend/collectives.h",
        "backend/links.h",
        "backend/network.h",
        "backend/transport.h",
    ],
    visibility = ["//c10d/hybrid:__pkg__"],
    deps = [
        "//c10d:backend",
        "//c10d:message_matcher",
        "//c10d:peers",
        "//core",
        "//core/kernels",
        "//core/os",
        "@com_google_absl//absl/functional:any_invocable",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
        "@gloo",
    ],
)
