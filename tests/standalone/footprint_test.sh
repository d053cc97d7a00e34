#!/usr/bin/env bash
# A program with a process group loads at most 25 MB.
set -euo pipefail

mapfile -t libraries < <(ldd "$1" | grep -o '/[^ ]*')
bytes=$(cat "$1" "${libraries[@]}" | wc -c)
echo "$bytes bytes in the program and ${#libraries[@]} libraries"
((${#libraries[@]} > 0 && bytes <= 25000000))
