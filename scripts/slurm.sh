#!/usr/bin/env bash
# Submit the commands on standard input as a Slurm job array, a task a line. Options go to sbatch:
#   scripts/table1.sh --list | scripts/slurm.sh --gres=gpu:1 --time=2:00:00
set -euo pipefail

if [[ ${1:-} != --task ]]; then
  if [[ -t 0 || ${1:-} == -h || ${1:-} == --help ]]; then
    sed -n '2,3s/^# //p' "$0"
    exit
  fi
  commands=$(grep -Ev '^[[:space:]]*(#|$)' | tr -d '\r') || {
    echo "error: standard input holds no commands: a table script's --list prints them" >&2
    exit 1
  }
  mkdir -p slurm-logs
  list=$(mktemp "$PWD/slurm-logs/list.XXXXXX") # a copy that cannot change while tasks wait
  printf '%s\n' "$commands" >"$list"
  exec sbatch --job-name=langguide --array="1-$(grep -c '' "$list")" --signal=B:USR1@120 --requeue \
    --output=slurm-logs/%A_%a.log --open-mode=append "$@" "$0" --task "$list"
fi

# One task. USR1 warns of the time limit. TERM is pre-emption, after which Slurm requeues the task itself, or scancel.
command=$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$2")
echo "$command"
warned='' status=0
# torchrun passes only these signals to its ranks. Left to its default, it dies of USR1 and they run on.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT},SIGUSR1
bash -c "exec $command" &
child=$!
trap 'warned=yes; kill -USR1 "$child"' USR1
trap 'kill -TERM "$child"' TERM
while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done # a trap ends `wait` early
wait "$child" || status=$?
# A stopped torchrun exits with 1. For one task of an array, SLURM_JOB_ID names the whole array.
if [[ $warned ]] && ((status)); then scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; fi
exit "$status"
