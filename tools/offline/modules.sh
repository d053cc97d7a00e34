# shellcheck shell=bash
# Local stand-ins for the registry's modules, so that a workspace with a MODULE.bazel builds from
# Debian's packages and downloads nothing. Source it.

# From each module to its name in third_party/libraries.bzl.
declare -rA SYSTEM_MODULES=(
  ["abseil-cpp"]=com_google_absl [asio]=asio [dlpack]=dlpack
  [google_benchmark]=com_github_google_benchmark [googletest]=com_google_googletest
  [highway]=com_google_highway [nlohmann_json]=nlohmann_json [onednn]=onednn [zlib]=zlib
)

# Bazel 7 depends on these, and building C++ does not use them.
readonly EMPTY_MODULES=(apple_support buildozer protobuf rules_java rules_license rules_proto rules_python)

# Makes the module $1 in the current folder, with a dependency on each further argument.
new_module() {
  mkdir -p "$1"
  touch "$1/BUILD"
  echo "module(name = \"$1\")" >"$1/MODULE.bazel"
  (($# == 1)) || printf 'bazel_dep(name = "%s")\n' "${@:2}" >>"$1/MODULE.bazel"
}

# Writes all the modules to the folder $1. $2 is Tandem's checkout, and $3 Bazel's install base.
write_modules() (
  local module folder
  mkdir -p "$1" && cd "$1" || exit
  for module in "${EMPTY_MODULES[@]}"; do new_module "$module"; done
  # Bazel refuses to override a module that nothing depends on.
  new_module buildozer "${!SYSTEM_MODULES[@]}"

  new_module rules_cc platforms
  cp -rL /usr/share/bazel/rules/cc/cc rules_cc/

  new_module platforms
  cp -r "$3"/platforms/{cpu,host,os} platforms/
  echo 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")' >>platforms/MODULE.bazel

  for module in "${!SYSTEM_MODULES[@]}"; do
    new_module "$module" rules_cc
    cp "$2"/third_party/{abseil,libraries}.bzl "$2/tools/offline/stand_in.bzl" "$module"
    printf 'load("//:stand_in.bzl", "stand_in")\nstand_in("%s")\n' "${SYSTEM_MODULES[$module]}" >"$module/BUILD"
  done
  for folder in /usr/include/absl/*/; do
    install -D -m 644 abseil-cpp/BUILD "abseil-cpp/${folder#/usr/include/}BUILD"
  done
)

# Prints Bazel's settings for the workspace $1. $2 is Tandem's checkout, and the rest is the command
# that starts Bazel. A module that the workspace overrides itself is left to it.
module_settings() {
  local modules scratch module
  modules=$TANDEM_CACHE/modules-$(cat "$2"/third_party/*.bzl "$2"/tools/offline/*.{bzl,sh} | cksum | tr ' ' -)
  if [[ ! -d $modules ]]; then
    scratch=$(mktemp -d "$modules.XXXXXX")
    write_modules "$scratch" "$2" "$(cd "$2" && "${@:3}" --batch --ignore_all_rc_files info install_base --noenable_bzlmod 2>/dev/null)" || return 1
    mv -T "$scratch" "$modules" 2>/dev/null || rm -rf "$scratch" # Another run was first.
  fi
  echo "common --enable_bzlmod --noenable_workspace --lockfile_mode=off --check_direct_dependencies=off"
  for module in "$modules"/*; do
    grep -qE "^[^#]*module_name *= *[\"']${module##*/}[\"']" "$1/MODULE.bazel" ||
      echo "common --override_module='${module##*/}=$module'"
  done
}
