#!/bin/sh
# usage: generate_stubs.sh PYTHON OUTPUT_DIR
set -eu
cd "$(dirname "$0")/.."
"$1" -m grpc_tools.protoc -I proto --python_out="$2" --pyi_out="$2" --grpc_python_out="$2" proto/trunkline/common/rpc/*.proto
