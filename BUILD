exports_files(
    [".clang-tidy"],
    visibility = ["//tools:__subpackages__"],
)

package_group(
    name = "internal",
    packages = ["//..."],
)
