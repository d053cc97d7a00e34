"""Stands in for rules_license, which @platforms loads."""

def license(name, **_kwargs):
    native.filegroup(name = name)
