#!/usr/bin/env bash
# Evaluates at each batch size, in float32 and with --amp. Further flags are passed on.
set -euo pipefail

tf=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
for batch in ${BATCH_SIZES:-1 2 4 8 16 32}; do
    for math in fp32 amp; do
        precision=--noamp
        [[ $math == amp ]] && precision=--amp
        bash "$tf/run_wt103_base.sh" eval "--eval_batch_size=$batch" "$precision" \
            "--raport_file=results/inference_bs${batch}_$math.json" "$@"
    done
done
