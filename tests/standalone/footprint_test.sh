#!/usr/bin/env bash
# Checks that the program $1, which creates a process group, takes at most 25 MB together with the
# shared libraries that it loads.
set -euo pipefail

mapfile -t libraries < <(ldd "$1" | grep -o '/[^ ]*')
bytes=$(cat "$1" "${libraries[@]}" | wc -c)
echo "$bytes bytes in the program and ${#libraries[@]} libraries"
((${#libraries[@]} > 0 && bytes <= 25000000))
