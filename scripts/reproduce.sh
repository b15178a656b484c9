#!/usr/bin/env bash
# Add cells to docs/reproduction.md, cheapest first. Stop it at any time. RECORDS=DIR replaces results/paper.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

plan=$("${module[@]}" reproduction.plan "${seeds[@]}")
if [[ ! $list ]]; then "${module[@]}" reproduction.page; fi
if [[ ! $plan ]]; then
  echo "every cell has a record for each of these seeds: ${seeds[*]}" >&2
  exit
fi
while IFS=$'\t' read -ra words; do
  add "$python" "$root/reproduction/run.py" "${words[@]}"
done <<<"$plan"

REPRODUCE_TRIED=$(mktemp -d) # where the runs note which datasets load
export REPRODUCE_TRIED
trap 'rm -r "$REPRODUCE_TRIED"' EXIT
trap 'exit 143' TERM # with a trap, the shell first waits for the runs to save
sweep
