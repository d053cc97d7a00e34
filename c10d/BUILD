load("//tools/build:defs.bzl", "tandem_library")

# Everything: the store, the front end, the backends and the launcher.
tandem_library(
    name = "c10d",
    srcs = ["c10d.cc"],
    hdrs = ["c10d.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":launch",
        ":process_group",
        "//c10d/shm",
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status:statusor",
    ],
)

# The front end, with no backend.
tandem_library(
    name = "process_group",
    srcs = ["process_group.cc"],
    hdrs = ["process_group.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":backend",
        ":rendezvous",
        ":scheduler",
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
    ],
)

# What a backend implements.
tandem_library(
    name = "backend",
    srcs = [
        "member.cc",
        "signature.cc",
    ],
    hdrs = [
        "backend.h",
        "doorbell.h",
        "member.h",
        "signature.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//core",
        "//core/os",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/types:span",
    ],
)

# Starts the ranks of a job on one host.
tandem_library(
    name = "launch",
    srcs = ["launch.cc"],
    hdrs = ["launch.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":launcher_environment",
        ":line_relay",
        "//c10d/store",
        "//core",
        "//core/os",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
    ],
)

tandem_library(
    name = "launcher_environment",
    srcs = ["launcher_environment.cc"],
    hdrs = ["launcher_environment.h"],
    deps = [
        "//core",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
    ],
)

tandem_library(
    name = "line_relay",
    srcs = ["line_relay.cc"],
    hdrs = ["line_relay.h"],
    deps = ["//core/os"],
)

tandem_library(
    name = "rendezvous",
    srcs = [
        "rendezvous.cc",
        "round.cc",
    ],
    hdrs = [
        "rendezvous.h",
        "round.h",
    ],
    deps = [
        ":backend",
        ":launcher_environment",
        "//c10d/store",
        "//core",
        "//core/os",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/time",
    ],
)

tandem_library(
    name = "scheduler",
    srcs = ["scheduler.cc"],
    hdrs = [
        "scheduler.h",
        "spinner.h",
    ],
    deps = [
        ":backend",
        "//core",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_highway//:hwy",
    ],
)
