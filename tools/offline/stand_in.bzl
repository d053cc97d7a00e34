"""Defines a package of a module that stands in for the registry's, from the system's library."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("//:libraries.bzl", "SYSTEM_LIBRARIES", "linkopts_for")

def stand_in(name):
    """Defines this package's targets of the library that SYSTEM_LIBRARIES has under `name`."""
    for label, libraries in SYSTEM_LIBRARIES[name]["targets"].items():
        package, target = label.split(":")
        if package == native.package_name():
            cc_library(
                name = target,
                linkopts = linkopts_for(libraries),
                visibility = ["//visibility:public"],
            )
