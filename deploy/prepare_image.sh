#!/bin/sh
# What every image starts with: a user, a model cache that it may write to, and a virtual environment.
set -eu
useradd --uid 10001 --user-group --create-home trunkline
install --directory --owner trunkline --group trunkline /models
python3 -m venv /opt/trunkline
/opt/trunkline/bin/pip install --no-cache-dir 'pip>=25.1' # For dependency groups.
