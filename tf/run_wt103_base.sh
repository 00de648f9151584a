#!/usr/bin/env bash
# NVIDIA's users run the script from this folder. A symbolic link would not survive Git for Windows.
exec bash "$(dirname "${BASH_SOURCE[0]}")/../run_wt103_base.sh" "$@"
