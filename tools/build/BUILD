load(":defs.bzl", "tandem_library")

tandem_library(
    name = "sanitizer_options",
    srcs = ["sanitizer_options.cc"],
    visibility = ["//visibility:public"],
    alwayslink = True,
)
