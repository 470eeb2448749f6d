#!/bin/sh
# usage: install.sh PYTHON VENV
# Installs this checkout into a virtual environment, with the GPU packages if there is a GPU.
# TORCH_INDEX names a package index to take torch from, such as PyTorch's own for CPUs or for CUDA 12.
set -eu
cd "$(dirname "$0")/.."
python=$2/bin/python

fail() {
  echo "trunkline: error: $1" >&2
  exit 1
}

if [ ! -x "$python" ]; then
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "Python 3.11 or newer is needed; name one with PYTHON=, as in: make serve PYTHON=python3.12"
  "$1" -m venv "$2" || { rm -f "$python"; exit 1; }
fi
"$python" -m pip install --quiet 'pip>=25.1' # For dependency groups.

driver_cuda=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')

if ! "$python" -m pip show --quiet torch 2>/dev/null; then
  if [ -n "${TORCH_INDEX:-}" ]; then
    "$python" -m pip install --index-url "$TORCH_INDEX" torch
  elif [ -n "$driver_cuda" ] && [ "$driver_cuda" -lt 13 ]; then
    fail "this driver runs CUDA $driver_cuda and the default torch needs 13; set TORCH_INDEX to PyTorch's CUDA 12 index"
  else
    # The release that CI tests. pip prefers its CPU build wherever it is offered one.
    "$python" -m pip install torch==2.13.0
  fi
fi

extra=
if [ -n "$driver_cuda" ]; then
  # The two NCCL wheels share a path, so the extra must follow torch's build rather than the driver.
  torch_cuda=$("$python" -c 'import torch; print((torch.version.cuda or "").split(".")[0])')
  extra=${torch_cuda:+[cu$torch_cuda]}
fi
"$python" -m pip install --editable ".$extra"
