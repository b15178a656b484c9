#!/usr/bin/env bash
# Run the published cells that have no record, cheapest first. Stop it at any time. RECORDS=DIR replaces results/.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

plan=$("${module[@]}" common.claims.missing "${seeds[@]}" --records "${RECORDS:-$root/results}" "$out")
if [[ ! $plan ]]; then
  echo "every cell has a record for each of these seeds: ${seeds[*]}" >&2
  exit
fi
while IFS=$'\t' read -ra words; do
  add "$python" "$root/exp_${words[0]}.py" "${words[@]:1}"
done <<<"$plan"

trap 'exit 143' TERM # with a trap, the shell first waits for the runs to save
finish cells
