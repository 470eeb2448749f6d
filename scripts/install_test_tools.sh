#!/bin/sh
# usage: install_test_tools.sh VENV
# Provides the programs that the tests run: those on PATH, else private copies in VENV, else the system's packages.
set -eu
venv=$(cd "$1" && pwd)
PATH=$venv/bin:$PATH

has() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# usage: provide PROGRAM HOMEBREW_FORMULA
provide() {
  for conda in micromamba mamba conda; do
    if has $conda && $conda create --yes --quiet --prefix "$venv/$1" --override-channels -c conda-forge "$1"; then
      echo "Installed $1 for the tests."
      ln -sf "../$1/bin/$1" "$venv/bin/$1"
      return
    fi
  done
  provide_from_system "$@"
}

provide_from_system() {
  echo "Installing $1 for the tests."
  if has apt-get; then
    as_root apt-get update -qq
    as_root apt-get install -qq --yes --no-install-recommends "$1"
  elif has dnf; then
    as_root dnf install --assumeyes "/usr/bin/$1"
  elif has brew; then
    brew install "$2"
  else
    echo "trunkline: error: the tests need $1 on PATH" >&2
    exit 1
  fi
}

# Debian 13 has a package of its own for it. Before that it came with Prometheus, whose installation starts a server.
unpack_promtool() (
  echo "Unpacking promtool for the tests."
  as_root apt-get update -qq
  cd "$(mktemp -d)"
  apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus
  dpkg-deb --extract ./*.deb .
  mv usr/bin/promtool "$venv/bin/"
  rm -r "$PWD"
)

has redis-server || provide redis-server redis
has docker-compose || docker compose version >/dev/null 2>&1 || provide docker-compose docker-compose
has chromium || provide_from_system chromium chromium  # conda-forge has none.
has promtool || if has apt-get; then unpack_promtool; else provide_from_system promtool prometheus; fi  # Nor this.
