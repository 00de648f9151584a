#!/usr/bin/env bash
# Opens a shell in the image, with any GPUs and this checkout. Arguments run in the shell's place.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
options=(--rm --init --interactive --network=host --ipc=host)
options+=(--ulimit memlock=-1 --ulimit stack=67108864) # NCCL pins host memory.
if nvidia-smi --list-gpus &>/dev/null; then
  options+=(--gpus all)
fi
if [[ -t 0 ]]; then
  options+=(--tty)
fi
exec docker run "${options[@]}" --volume "$checkout:/workspace/transformer-xl" \
  --workdir /workspace/transformer-xl/tf transformer-xl:latest "${@:-bash}"
