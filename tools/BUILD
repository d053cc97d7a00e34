exports_files(
    ["setup.sh"],
    visibility = ["//tests:__subpackages__"],
)

# buildifier: disable=native-sh-binary
sh_binary(
    name = "compile_commands",
    srcs = ["compile_commands.py"],
)
