exports_files(
    [".clang-tidy"],
    visibility = ["//tools:__subpackages__"],
)

# Installs Tandem for CMake and pkg-config: tools/bazel run //:install -- --prefix=DIR
alias(
    name = "install",
    actual = "//tools/install",
    visibility = ["//visibility:public"],
)

package_group(
    name = "internal",
    packages = ["//..."],
)
