# shellcheck shell=bash
# Installs what the scripts in this folder need. Source it; every function is quick and silent
# when there is nothing to do.

TANDEM_CACHE=${TANDEM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tandem}

# The conda-forge package of the PyTorch that is tested, linted against and measured.
# shellcheck disable=SC2034  # The scripts that source this file use it.
PYTORCH_PACKAGE=pytorch-cpu=2.14.1

say() {
  echo "tandem: $*" >&2
}

# Runs a command while no other set-up of this user does.
exclusively() {
  mkdir -p "$TANDEM_CACHE"
  (flock 9 && "$@" 9>&-) 9>"$TANDEM_CACHE/setup.lock"
}

# Prints those of the given Debian packages that are not installed.
missing_packages() {
  local installed package
  installed=$(dpkg-query --show --showformat='<${Package} ${db:Status-Status}>' "$@" 2>/dev/null) || true
  for package in "$@"; do
    [[ $installed == *"<$package installed>"* ]] || echo "$package"
  done
}

# Installs the missing ones of the given Debian packages. On other systems, and with
# TANDEM_SKIP_PACKAGES=1, it does nothing.
install_packages() {
  if [[ ${TANDEM_SKIP_PACKAGES:-} == 1 ]] || ! command -v apt-get >/dev/null; then
    return 0
  fi
  local missing apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0

  say "installing Debian packages: ${missing[*]}"
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  if command -v "${apt[0]}" >/dev/null; then
    # A source that cannot be refreshed may not be the one that has these packages.
    exclusively "${apt[@]}" update >&2 || true
    exclusively "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null && return 0
  fi
  say "could not install them. Ask an administrator to run:"
  say "  apt-get update && apt-get install --no-install-recommends ${missing[*]}"
  say "or set TANDEM_SKIP_PACKAGES=1 to go on without them."
  return 1
}

# Prints the path of micromamba, mamba or conda.
find_conda() {
  type -P micromamba || type -P mamba || type -P conda
}

# Installs the conda-forge packages "${@:2}" into the folder $1, unless they are there already.
create_conda_prefix() {
  local prefix=$1 conda
  shift
  [[ ! -e $prefix/.complete ]] || return 0
  if ! conda=$(find_conda); then
    say "installing $* needs micromamba, mamba or conda on PATH."
    return 1
  fi
  say "installing from conda-forge into $prefix: $*"
  rm -rf "$prefix"
  if ! "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2; then
    say "$conda could not install $*"
    return 1
  fi
  touch "$prefix/.complete"
}

# Prints a folder that holds the given conda-forge packages, and installs them on first use.
conda_prefix() {
  local name="$*"
  local prefix=$TANDEM_CACHE/${name//[^A-Za-z0-9.]/-}
  [[ -e $prefix/.complete ]] || exclusively create_conda_prefix "$prefix" "$@" || return 1
  echo "$prefix"
}
