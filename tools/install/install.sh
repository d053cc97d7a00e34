#!/usr/bin/env bash
# Installs Tandem's libraries, headers and programs, with the files through which CMake and
# pkg-config find them. Bazel runs it in a folder that holds all of those.
set -euo pipefail

usage() {
  cat <<'END'
Usage: tools/bazel run //:install -- --prefix=DIR
Installs Tandem under DIR, which may be moved afterwards:

  include/tandem/           tandem.h, which is the C ABI, and the headers of the C++ API
  lib/libtandem.so          the C ABI
  lib/libtandem_cxx.a       the C++ API
  lib/cmake/Tandem/         for find_package(Tandem)
  lib/pkgconfig/tandem.pc   for pkg-config
  bin/tandem-launch         starts the ranks of a job
  bin/tandem-store          serves a TCP store
  share/doc/tandem/         the notices of the third-party code in those files
END
}

die() {
  echo "install: $*" >&2
  exit 1
}

prefix=
while (($# > 0)); do
  case $1 in
    --help) usage && exit ;;
    --prefix=*) prefix=${1#*=} ;;
    --prefix) prefix=${2:-} && shift ;;
    *) die "unknown argument \"$1\"; see --help" ;;
  esac
  shift || true
done
[[ -n $prefix ]] || die "say where to install, with --prefix=DIR"
# The shell leaves the tilde of --prefix=~/folder as it is.
[[ $prefix != \~ && $prefix != \~/* ]] || prefix=$HOME${prefix:1}
[[ $prefix == /* ]] || prefix=${BUILD_WORKING_DIRECTORY:-$PWD}/$prefix
{ mkdir -p "$prefix" && [[ -w $prefix ]]; } || die "cannot write to $prefix"

# Copies the file $2 to $3 under the prefix, with the permissions $1. It replaces the file instead of
# overwriting it, so a program that is running keeps its old copy.
put() {
  install -D -T -m "$1" "$2" "$prefix/$3"
}

here=tools/install
while read -r file; do
  put 644 "$here/cxx_prefix/$file" "$file"
done < <(find -L "$here/cxx_prefix" -type f -printf '%P\n')
put 644 capi/tandem.h include/tandem/tandem.h
put 755 capi/libtandem.so.1 lib/libtandem.so.1
ln -sfT libtandem.so.1 "$prefix/lib/libtandem.so"
for file in TandemConfig TandemConfigVersion TandemLinkFlags; do
  put 644 "$here/$file.cmake" "lib/cmake/Tandem/$file.cmake"
done
put 644 "$here/tandem.pc" lib/pkgconfig/tandem.pc
put 755 tools/launch/launch bin/tandem-launch
put 755 tools/store_server/store_server bin/tandem-store
"$here/third_party_notices" | put 644 /dev/stdin share/doc/tandem/THIRD_PARTY_NOTICES
echo "Installed Tandem in $prefix"
