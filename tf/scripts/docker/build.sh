#!/usr/bin/env bash
# Builds the image transformer-xl:latest. FROM_IMAGE_NAME names another base image.
# Arguments go to `docker build`.
set -euo pipefail

# NVIDIA's images from 25.01 on need compute capability 7.5, which leaves out the V100.
capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true)
if grep -qE '^([0-6]\.|7\.[0-4])' <<<"$capabilities"; then
  FROM_IMAGE_NAME=${FROM_IMAGE_NAME:-nvcr.io/nvidia/tensorflow:24.12-tf2-py3}
fi

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
exec docker build --network=host --tag transformer-xl:latest \
  ${FROM_IMAGE_NAME:+--build-arg "FROM_IMAGE_NAME=$FROM_IMAGE_NAME"} "$@" "$checkout"
