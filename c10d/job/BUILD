load("//tools/build:defs.bzl", "tandem_library")

# The protocol by which a job replaces its group with one of other members.
tandem_library(
    name = "job",
    srcs = [
        "job_keys.cc",
        "job_record.cc",
        "joiner_watcher.cc",
        "membership.cc",
    ],
    hdrs = [
        "job_keys.h",
        "job_record.h",
        "joiner_watcher.h",
        "membership.h",
    ],
    implementation_deps = [
        "//c10d:backend",
        "//core:core_private",
        "@com_google_absl//absl/strings",
    ],
    visibility = ["//:internal"],
    deps = [
        "//c10d/store",
        "//core",
        "@com_google_absl//absl/status",
        "@com_google_absl//absl/status:statusor",
        "@com_google_absl//absl/time",
    ],
)
