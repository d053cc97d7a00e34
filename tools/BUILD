exports_files(
    ["setup.sh"],
    visibility = ["//tests/manual:__pkg__"],
)
