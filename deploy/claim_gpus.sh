#!/usr/bin/env bash
# usage: claim_gpus.sh COUNT FOLDER COMMAND...
# Runs COMMAND on COUNT GPUs of its own, since Compose gives all the replicas of a service the same ones.
# A claim is a lock on a file in FOLDER, which the replicas share. It ends with the process, however that ends.
set -euo pipefail
count=$1 folder=$2
shift 2
mkdir -p "$folder"

exec {turn}>"$folder/turn"
flock "$turn" # Two that claimed at once might each get a part of what they need.
claimed=()
for gpu in $(nvidia-smi --query-gpu=uuid --format=csv,noheader); do
  exec {lock}>"$folder/$gpu"
  if ((${#claimed[@]} < count)) && flock --nonblock "$lock"; then claimed+=("$gpu"); fi
done
if ((${#claimed[@]} < count)); then
  echo "trunkline: error: this worker needs $count GPUs, and ${#claimed[@]} are free" >&2
  exit 1
fi
exec {turn}>&-

CUDA_VISIBLE_DEVICES=$(IFS=, && echo "${claimed[*]}") exec "$@"
