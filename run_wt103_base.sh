#!/usr/bin/env bash
# The base model on WikiText-103. Further flags are passed on, and override the preset's.
set -euo pipefail

root=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
if [[ -z ${PYTHON:-} ]]; then
    # A .venv that was made on the host is of no use inside the container.
    PYTHON=python3
    if [[ -z ${VIRTUAL_ENV:-}${NVIDIA_PRODUCT_NAME:-} && -x $root/.venv/bin/python ]]; then
        PYTHON=$root/.venv/bin/python
    fi
fi
main=("$PYTHON" "$root/tf/main.py")
data=("--data_dir=$root/data/wikitext-103")
base=("${data[@]}" --preset=wt103_base "--model_dir=$root/tf/LM-TFM")

usage() {
    cat <<USAGE
Usage: bash run_wt103_base.sh COMMAND [FLAGS]

  train_data   Write the train and valid records
  test_data    Write the test records
  train [N]    Train on N GPUs of this machine; by default on all
  eval         Evaluate the newest checkpoint on the test split

COMMAND --help lists the flags.
USAGE
}

# The default model folder is tf/LM-TFM, which NVIDIA's instructions call LM-TFM because they run in
# tf/. This prints the path of a model or a checkpoint, from tf/ if it is there and not here.
find_model() {
    local in_tf=$root/tf/$1
    if [[ ! -e $1 && ! -e $1.index && (-f $in_tf/checkpoint || -f $in_tf.index) ]]; then
        printf %s "$in_tf"
    else
        printf %s "$1"
    fi
}

evaluate() {
    local flags=("${base[@]}" --verbose) previous='' word
    [[ " $*" == *" --input"* ]] || flags+=(--eval_split=test)
    for word in "$@"; do
        if [[ $previous =~ ^--(model_dir|eval_ckpt_path)$ ]]; then
            flags+=("$(find_model "$word")")
        elif [[ $word =~ ^--(model_dir|eval_ckpt_path)= ]]; then
            flags+=("${word%%=*}=$(find_model "${word#*=}")")
        else
            flags+=("$word")
        fi
        previous=$word
    done
    exec "${main[@]}" eval "${flags[@]}"
}

command=${1:-}
shift || true
case $command in
train_data)
    exec "${main[@]}" prepare "${data[@]}" --tgt_len=192 --num_passes=2 --eval_batch_size=0 "$@"
    ;;
test_data)
    exec "${main[@]}" prepare "${data[@]}" --tgt_len=64 --eval_batch_size=16 "$@"
    ;;
train)
    ranks=0
    if [[ ${1:-} =~ ^[0-9]+$ ]]; then
        ranks=$1
        shift
    fi
    exec "${main[@]}" "${base[@]}" "--ranks=$ranks" "$@"
    ;;
eval)
    evaluate "$@"
    ;;
-h | --help)
    usage
    ;;
*)
    usage >&2
    exit 1
    ;;
esac
