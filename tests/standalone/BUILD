load(":standalone_test.bzl", "standalone_test")
load(":targets.bzl", "PUBLIC_LIBRARIES")

[
    standalone_test(
        name = library[2:].replace("/", "_").replace(":", "_") + "_test",
        size = "small",
        library = library,
        may_reach = may_reach,
        tags = ["unsanitized"],
    )
    for library, may_reach in PUBLIC_LIBRARIES.items()
]

# buildifier: disable=native-sh-test
sh_test(
    name = "footprint_test",
    size = "small",
    srcs = ["footprint_test.sh"],
    args = ["$(rootpath //examples/hello)"],
    data = ["//examples/hello"],
    tags = ["unsanitized"],
)
