#!/usr/bin/env bash
# Compares the C ABI with its record in capi/abi/abi.txt: each function's signature, each struct's
# layout and each constant. It also checks what libtandem.so exports and needs, and its size.
#
# A line of the record must never change or go, or programs that are already built would break. The
# one exception is the size of a struct that starts with struct_size, which may grow.
set -euo pipefail

library=capi/libtandem.so.1
scratch=$TEST_TMPDIR

fail() {
  echo "$*"
  exit 1
}

mkdir "$scratch/tandem" && cp capi/tandem.h "$scratch/tandem"
header=$(gcc -fpreprocessed -dD -E -P capi/tandem.h | tr -s '\n ' ' ')
# A field's name is its last word, or for a function pointer the one in (*name).
grep -oE 'typedef struct \w+ \{[^}]*\}' <<<"$header" |
  while read -r _ _ type fields; do
    echo "STRUCT($type)"
    tr ';' '\n' <<<"$fields" | sed -nE "s/.*\(\*(\w+)\).*/\1/; s/(.*\W)?(\w+)$/FIELD($type, \2)/p"
  done >"$scratch/declarations.inc"
grep -oE 'TANDEM_\w+ =' capi/tandem.h | sed -E 's/(\w+) =/CONSTANT(\1)/' >>"$scratch/declarations.inc"
gcc -std=c99 -pedantic -Wall -Wextra -Werror -I"$scratch" -aux-info "$scratch/prototypes" \
  tests/capi/describe_abi.c -o "$scratch/describe"
{
  sed -nE 's|^/\* .*/tandem\.h:.* \*/ extern (.*);$|function \1|p' "$scratch/prototypes"
  "$scratch/describe"
  # Sizes and offsets do not show the types of the fields, or those behind the typedefs.
  grep -oE 'typedef (struct \w+ \{[^}]*|\w+ \w+;)' <<<"$header" | sed 's/ *[{;] */\n  /g' | grep '\w'
} >"$scratch/abi.txt"
diff <(grep -v '^#' capi/abi/abi.txt) "$scratch/abi.txt" || fail "the header (>) differs from the record (<)"

declared=$(sed -nE 's/^function [^(]*\b(tandem_\w+) \(.*/\1/p' "$scratch/abi.txt" | sort)
exported=$(nm --dynamic --defined-only --format=just-symbols "$library" | sort)
diff <(echo "$declared") <(echo "$exported") || fail "the exports (>) differ from the header (<)"

dynamic=$(readelf --dynamic "$library")
[[ $dynamic == *"soname: [libtandem.so.1]"* ]] || fail "the soname is wrong: $dynamic"
if grep NEEDED <<<"$dynamic" | grep -vE '\[(lib(c|dl|gcc_s|m|pthread|stdc\+\+)\.so|ld-linux)'; then
  fail "the library needs more than the C and C++ runtimes"
fi
bytes=$(stat --dereference --format=%s "$library")
((bytes < 5000000)) || fail "the library has $bytes bytes, and the limit is 5 MB"
