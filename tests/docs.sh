# shellcheck shell=bash
# Helpers for the scripts that run what the docs show. Source it.

# Prints the fenced blocks in language $1 of the file $2. With $3, it prints only those between the
# heading of that text and the next heading.
blocks() {
  awk -v language="$1" -v wanted="${3:-}" '
    /^```/ { fenced = !fenced; shown = fenced && $0 == "```" language && (wanted == "" || heading == wanted); next }
    !fenced && /^#+ / { heading = $0; sub(/^#+ /, "", heading) }
    shown' "$2"
}

# Fails unless the command "${@:2}" succeeds, and prints the line $1 twice: once for each of two ranks.
expect_from_both_ranks() {
  local output
  output=$("${@:2}" 2>&1) && [[ $(grep -oF "$1" <<<"$output" | wc -l) == 2 ]] && return
  echo "${*:2} should have printed \"$1\" on two ranks: $output"
  return 1
}

# Commits the working tree of the checkout $1, changes included, to a new repository in the folder $2.
commit_working_tree() {
  git init --quiet "$2"
  git -C "$1" ls-files -z --cached --others --exclude-standard |
    tar -C "$1" --null --ignore-failed-read -T - -cf - | tar -C "$2" -xf -
  git -C "$2" add --all
  git -C "$2" -c user.name=test -c user.email=test@localhost commit --quiet -m Test
}
