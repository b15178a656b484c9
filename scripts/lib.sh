# shellcheck shell=bash
# Sourced by every table and figure script, whose flags go to the end of each command, where they win.
#   --list     print the commands and run nothing
#   --cost     --list, and then an estimate of the work, the downloads and the hours at TFLOPS (default: 20)
#   SEEDS      default: 0 1 2
#   PYTHON     default: python
#   JOBS       runs at once; default: one a GPU, or 1
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python}
module=(env "PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}" "$python" -P -m)
langguide=("${module[@]}" common)
read -rd '' -a seeds <<<"${SEEDS:-0 1 2}" || true # it reads to the end, which `read` counts as failure
# shellcheck disable=SC2034  # all.sh reads data
commands='' flags=() list='' cost='' data=data out=runs previous=''

for word in "$@"; do
  case $word in
    -h | --help)
      sed -n '2s/^# //p' "$0"
      sed -n '3,7s/^# //p' "$root/scripts/lib.sh"
      echo "Other flags, such as --preset small, --data DIR and --out DIR, go to every run."
      exit
      ;;
    --list) list=yes ;;
    --cost) list=yes cost=yes ;;
    *) flags+=("$word") ;;
  esac
  if [[ $word =~ ^--(data|out)=(.*) ]]; then printf -v "${BASH_REMATCH[1]}" %s "${BASH_REMATCH[2]}"; fi
  if [[ $previous =~ ^--(data|out)$ ]]; then printf -v "${BASH_REMATCH[1]}" %s "$word"; fi
  previous=$word
done

# Add a command to the list, with the user's flags. Single quotes read the same to a shell and to the sweep.
add() {
  local word line='' quote="'\\''"
  for word in "$@" ${flags[@]+"${flags[@]}"}; do
    [[ $word =~ ^[A-Za-z0-9_./=+:,@%-]+$ ]] || word="'${word//\'/$quote}'"
    line+=" $word"
  done
  commands+=${line# }$'\n'
}

# runs_of NAME FLAGS...: add the runs that fill this table or figure, for each seed.
runs_of() {
  local lines words seed
  lines=$("${module[@]}" common.report.cells "$1")
  while IFS=$'\t' read -ra words; do
    for seed in "${seeds[@]}"; do
      add "$python" "$root/exp_${words[0]}.py" "${words[@]:1}" "${@:2}" --seed "$seed"
    done
  done <<<"$lines"
}

# Run the list, or with --list print it and stop.
sweep() {
  if [[ $list ]]; then
    printf %s "$commands"
    if [[ $cost ]]; then printf %s "$commands" | "${module[@]}" common.claims.cost >&2; fi
    exit
  fi
  printf %s "$commands" | "${langguide[@]}" sweep --logs "$out/logs" ${JOBS:+--jobs "$JOBS"}
}

# finish NAME...: sweep, then report these tables and figures. Only the report goes to standard output.
finish() {
  local status=0
  if [[ $list ]]; then sweep; else sweep >&2 || status=$?; fi
  if ((status < 128)); then "${langguide[@]}" report --out "$out" "$@"; fi
  return "$status"
}
