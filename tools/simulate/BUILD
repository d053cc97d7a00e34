load("//tools/build:defs.bzl", "tandem_binary", "tandem_library")

# Runs the network backends' algorithms and executor for thousands of ranks in one process.
tandem_binary(
    name = "simulate",
    srcs = ["main.cc"],
    visibility = ["//visibility:public"],
    deps = [
        ":job_simulator",
        ":simulator",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
        "@com_google_absl//absl/strings:str_format",
        "@nlohmann_json//:json",
    ],
)

tandem_library(
    name = "simulator",
    srcs = [
        "collective_call.cc",
        "in_process_network.cc",
        "simulated_group.cc",
        "survey.cc",
    ],
    hdrs = [
        "collective_call.h",
        "in_process_network.h",
        "simulated_group.h",
        "survey.h",
    ],
    visibility = ["//:internal"],
    deps = [
        "//c10d:backend",
        "//c10d/algorithms:topology",
        "//c10d/net:backend",
        "//c10d/net:failure_detector",
        "//c10d/net:transport",
        "//core",
        "@com_google_absl//absl/container:flat_hash_map",
        "@com_google_absl//absl/container:flat_hash_set",
        "@com_google_absl//absl/functional:function_ref",
        "@com_google_absl//absl/strings:str_format",
    ],
)

# Runs the membership protocol through seeded faults, on a virtual clock.
tandem_library(
    name = "job_simulator",
    srcs = [
        "job/simulated_job.cc",
        "job/simulated_process.cc",
        "job/virtual_time.cc",
    ],
    hdrs = ["job/simulated_job.h"],
    implementation_deps = [
        "//c10d:backend",
        "//c10d/job",
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/functional:function_ref",
    ],
    private_hdrs = [
        "job/simulated_process.h",
        "job/virtual_time.h",
        "job/world.h",
    ],
    visibility = ["//:internal"],
)
