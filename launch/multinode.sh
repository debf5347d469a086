#!/usr/bin/env bash
# Run this on every machine, with the same settings and each its own NODE_RANK:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=first-host launch/multinode.sh recipe=megatron_8b data=/shared/corpus save_dir=/shared/run
#
# Each machine starts one worker for each of its own devices, so their counts may differ.
set -euo pipefail

# Plain torchrun kills its workers 30 s after a signal, which a large checkpoint can outlast.
exec "${PYTHON:-python3}" "$(dirname "$0")/patient_torchrun.py" \
    --nnodes "${NNODES:?the number of machines}" \
    --node-rank "${NODE_RANK:?the number of this machine, from 0}" \
    --master-addr "${MASTER_ADDR:?the address of machine 0}" \
    --master-port "${MASTER_PORT:-29500}" \
    "$(dirname "$0")/train.py" "$@"
