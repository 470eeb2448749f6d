#!/bin/sh
# usage: install_redis.sh VENV
# Provides redis-server for the tests: the one on PATH, else a private copy in VENV, else the system's package.
set -eu
venv=$(cd "$1" && pwd)

has() { command -v "$1" >/dev/null 2>&1; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

has redis-server && exit
echo "Installing redis-server for the tests."
for conda in micromamba mamba conda; do
  if has $conda && $conda create --yes --quiet --prefix "$venv/redis" --override-channels -c conda-forge redis-server; then
    ln -sf ../redis/bin/redis-server "$venv/bin/redis-server"
    exit
  fi
done
if has apt-get; then
  as_root apt-get update -qq
  as_root apt-get install -qq --yes --no-install-recommends redis-server
elif has dnf; then
  as_root dnf install --assumeyes /usr/bin/redis-server
elif has brew; then
  brew install redis
else
  echo "trunkline: error: the tests need redis-server on PATH" >&2
  exit 1
fi
