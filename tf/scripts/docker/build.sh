#!/usr/bin/env bash
# Builds the image transformer-xl:latest. FROM_IMAGE_NAME names another base image.
# Arguments go to `docker build`.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
exec docker build --network=host --tag transformer-xl:latest \
  ${FROM_IMAGE_NAME:+--build-arg "FROM_IMAGE_NAME=$FROM_IMAGE_NAME"} "$@" "$checkout"
