#!/usr/bin/env bash
# The project's own claims, or those of them that are named, such as cifar100-1: study.sh [JOB...] [FLAGS]
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

claims=()
while ((${#flags[@]})) && [[ ${flags[0]} != -* ]]; do
  claims+=("study-${flags[0]}")
  flags=("${flags[@]:1}")
done
((${#claims[@]})) || claims=("$root/common/claims/ours.toml")
for claim in "${claims[@]}"; do
  "${langguide[@]}" verify "$claim" ${list:+--list} ${cost:+--cost} ${JOBS:+--jobs "$JOBS"} ${flags[@]+"${flags[@]}"}
done
