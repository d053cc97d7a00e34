load("//tools/build:defs.bzl", "tandem_binary", "tandem_library", "tandem_test")

# Tests of growing a job, and of the trainer that heals one. ./run has those that need several hosts.
tandem_test(
    name = "healing_test",
    srcs = [
        "elastic_trainer_test.cc",
        "grow_test.cc",
    ],
    deps = [
        ":checked_task",
        "//autograd/ddp:elastic_trainer",
        "//c10d/job",
        "//core/os",
        "//tests/harness",
        "//tests/harness:matchers",
    ],
)

# The sanitizers do not follow a switch between fibers.
tandem_test(
    name = "simulation_test",
    srcs = ["simulation_test.cc"],
    tags = ["unsanitized"],
    deps = [
        "//tools/simulate:job_simulator",
        "@com_google_googletest//:gtest_main",
    ],
)

tandem_library(
    name = "checked_task",
    testonly = True,
    hdrs = ["checked_task.h"],
    deps = [
        "//autograd",
        "//c10d:process_group",
        "//core",
    ],
)

# The rank of chaos.py.
tandem_binary(
    name = "worker",
    testonly = True,
    srcs = ["worker.cc"],
    deps = [
        ":checked_task",
        "//autograd/ddp:elastic_trainer",
        "//c10d",
        "//core:program",
        "@com_google_absl//absl/flags:flag",
    ],
)
