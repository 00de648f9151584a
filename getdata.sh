#!/usr/bin/env bash
# Downloads data sets into data/: WikiText-103, or those named, or `full` for all. See --help.
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
exec "${PYTHON:-python3}" "$root/tf/data/download.py" --data_dir="$root/data" "$@"
