load("//tools/build:defs.bzl", "tandem_library")

tandem_library(
    name = "ddp",
    srcs = [
        "data_parallel.cc",
        "reducer.cc",
    ],
    hdrs = [
        "data_parallel.h",
        "reducer.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//autograd:variable",
        "//c10d:process_group",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)
