#!/bin/sh
# Tracks three scripts that know nothing of tensorkeep, and asks where the last file came from.
# It writes three models and the store .tensorkeep into the working directory.
set -e
here=$(dirname "$0")

tensorkeep run -- python "$here/pretrain.py"
tensorkeep run -- python "$here/finetune.py"
cp tuned.joblib shipped.joblib
tensorkeep run -- python "$here/evaluate.py" shipped.joblib
tensorkeep lineage shipped.joblib
