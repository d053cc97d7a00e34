load("//tools/build:defs.bzl", "tandem_benchmark", "tandem_library")

# Everything: the store, the front end, the backends and the launcher.
tandem_library(
    name = "c10d",
    srcs = ["c10d.cc"],
    hdrs = ["c10d.h"],
    implementation_deps = ["//core"],
    visibility = ["//visibility:public"],
    deps = [
        ":launch",
        ":process_group",
        "//c10d/gloo",
        "//c10d/hybrid",
        "//c10d/shm",
        "//c10d/store",
        "@com_google_absl//absl/status:statusor",
    ],
)

# The front end, with no backend.
tandem_library(
    name = "process_group",
    srcs = [
        "group_state.cc",
        "process_group.cc",
        "regroup.cc",
        "subgroup.cc",
    ],
    hdrs = [
        "peer_op.h",
        "process_group.h",
    ],
    implementation_deps = [
        ":rendezvous",
        ":scheduler",
        "//c10d/store",
        "@com_google_absl//absl/strings",
    ],
    private_hdrs = ["group_state.h"],
    visibility = ["//visibility:public"],
    deps = [
        ":backend",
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
        "fault.cc",
        "flight_record.cc",
        "member.cc",
        "operation.cc",
        "signature.cc",
    ],
    hdrs = [
        "backend.h",
        "doorbell.h",
        "fault.h",
        "flight_record.h",
        "member.h",
        "network_options.h",
        "operation.h",
        "signature.h",
    ],
    implementation_deps = [
        "//core/os",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/strings:cord",
        "@com_google_absl//absl/strings:str_format",
        "@com_google_absl//absl/time",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/types:span",
    ],
)

# Sends and receives for a backend that has a stream of bytes to each peer.
tandem_library(
    name = "mailroom",
    srcs = ["mailroom.cc"],
    hdrs = ["mailroom.h"],
    visibility = [
        "//c10d:__subpackages__",
        "//tests/fuzz:__pkg__",
    ],
    deps = [
        ":backend",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
    ],
)

# Sockets between a group's ranks, and the failure monitor on them.
tandem_library(
    name = "peers",
    srcs = [
        "monitor.cc",
        "monitor_protocol.cc",
        "peer_sockets.cc",
    ],
    hdrs = [
        "monitor.h",
        "monitor_protocol.h",
        "peer_sockets.h",
    ],
    visibility = [
        "//c10d:__subpackages__",
        "//tests/fuzz:__pkg__",
    ],
    deps = [
        ":backend",
        "//core",
        "//core/os",
        "//core/os:network",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/strings",
        "@com_google_absl//absl/types:span",
    ],
)

# Starts the ranks of a job on one host.
tandem_library(
    name = "launch",
    srcs = ["launch.cc"],
    hdrs = ["launch.h"],
    implementation_deps = [
        ":line_relay",
        "//c10d/store",
        "//core",
        "//core/os",
        "@com_google_absl//absl/cleanup",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":launcher_environment",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/time",
    ],
)

tandem_library(
    name = "launcher_environment",
    srcs = ["launcher_environment.cc"],
    hdrs = ["launcher_environment.h"],
    implementation_deps = [
        "//core",
        "@com_google_absl//absl/strings",
    ],
    deps = ["@com_google_absl//absl/status:statusor"],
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
        "hosted_store.cc",
        "rendezvous.cc",
        "round.cc",
    ],
    hdrs = [
        "hosted_store.h",
        "rendezvous.h",
        "round.h",
    ],
    visibility = [
        "//c10d/rpc:__pkg__",
        "//tests/fuzz:__pkg__",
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
    srcs = [
        "request.cc",
        "scheduler.cc",
        "staging.cc",
        "tick_clock.cc",
        "work.cc",
    ],
    hdrs = [
        "flight_recorder.h",
        "request.h",
        "scheduler.h",
        "spinner.h",
        "staging.h",
        "tick_clock.h",
        "work.h",
    ],
    deps = [
        ":backend",
        "//allocator",
        "//core",
        "//core:core_private",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
        "@com_google_absl//absl/types:span",
        "@com_google_highway//:hwy",
    ],
)

tandem_benchmark(
    name = "group_benchmark",
    srcs = ["group_benchmark.cc"],
    deps = [":c10d"],
)
