workspace(name = "tandem")

load("//third_party:deps.bzl", "tandem_deps")

tandem_deps()
