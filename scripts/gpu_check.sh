#!/usr/bin/env bash
# What needs a real GPU, with no network, in stages of under 8 minutes. Each saves as it goes.
# Usage: scripts/gpu_check.sh [--cpu] [--out DIR] [--data DIR] [STAGE...]
#   prepare   fill LANGGUIDE_CACHE for the others. It needs the network and no GPU, and runs only when named
#   op        the fused op's tests and sanitizers
#   losses    the loss benchmark
#   scripts   each of the seven scripts, --cuda-graph and --compile
#   speed     the training benchmark
#   cells     published cells, cheapest first. Run it again to carry on
#   --cpu     rehearse on the CPU, with no sanitizers and small cells that are not kept
#   --out     holds gpu_check.md, the benchmarks' records and the logs (default: results/benchmarks)
# shellcheck disable=SC2329  # the stages are called by name
set -uo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
python=${PYTHON:-python} device=cuda out='' data=$root/data stages=() failed=0
while (($#)); do
  case $1 in
    --cpu) device=cpu ;;
    --out | --data) printf -v "${1#--}" %s "$(realpath -m -- "${2:?needs a folder}")" && shift ;;
    prepare | op | losses | scripts | speed | cells) stages+=("$1") ;;
    *) sed -n '2,11s/^# //p' "$0" && exit 2 ;;
  esac
  shift
done
((${#stages[@]})) || stages=(op losses scripts speed cells)
cd "$root" || exit
if [[ ! $out ]]; then # a rehearsal must not replace the CPU's full records
  if [[ $device == cpu ]]; then out=$root/runs/gpu_check; else out=$root/results/benchmarks; fi
fi
export LANGGUIDE_CACHE=${LANGGUIDE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/langguide} # the tests then share the built op
report=$out/gpu_check.md log=$out/gpu_check.log runs=$root/runs/gpu_check

# step NAME SECONDS COMMAND...: at most so long, and never past the stage's end.
step() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS result=FAILED last
  shift 2
  echo "== $stage: $name" >>"$log"
  timeout --kill-after 20 "$((limit > 0 ? limit : 1))" "$@" >>"$log" 2>&1 </dev/null
  case $?-$stage in
    0-*) result=passed ;;
    124-cells) [[ $(find "$runs/cells" -name log.jsonl -size +0 -newer "$report") ]] && result="passed, to its limit" ;;
    124-* | 137-*) result="TIMED OUT" ;;
    127-*) result="NOT INSTALLED" ;;
  esac
  last=$(grep . "$log" | tail -n 1)
  if [[ $result != passed* ]]; then failed=1 && tail -n 30 "$log" >&2; fi
  last=${last//"$root"\//}
  echo "| $name | $result | $((SECONDS - start)) | \`${last//[|\`]/ }\` |" | tee -a "$report"
}

# Each method's text is in some command. None needs a download but MiniLM's, which `prepare` turns into cache entries.
experiments=(
  "iid --method exlg+borlan --loss-backend fused"
  "ood --method exlg+borlan --loss-backend fused"
  "texture --method exlg+borlan --loss-backend fused"
  "pgd --method exlg+borlan --loss-backend fused"
  "shortcut --method imlg --precision $([[ $device == cuda ]] && echo float16 || echo auto)"
  "cl --method exlg --strategy derpp --loss-backend fused"
  "da --method borlan --label-ratio 0.1 --augment strong --loss-backend fused"
  "cl --method exlg --seed 1 --cuda-graph --loss-backend fused"
  "iid --method exlg --seed 1 --compile --loss-backend fused"
)

stage_prepare() {
  {
    printf 'langguide %s --device cpu\n' "${experiments[@]}"
    printf "langguide iid --dataset cifar10 --fraction 0.02 --concept-lm minilm --device cpu --data '$data' --method %s\n" \
      exlg+borlan imlg
  } | "$python" -m common prepare && "$python" benchmarks/bench_losses.py --prepare
}

stage_op() {
  local pytest=("$python" -m pytest -q -p no:cacheprovider) tool
  step build 150 "$python" -c "
import torch
from common import AlignmentLoss
print(AlignmentLoss(torch.eye(2, device='$device'), backend='fused').backend)"
  step tests 240 "${pytest[@]}" -n 4 tests/losses/test_{cuda_device,losses,losses_module}.py -k "$device"
  if [[ $device == cpu ]]; then return; fi
  for tool in memcheck racecheck; do
    # Without torch's caching, each tensor is an allocation of its own, whose bounds the sanitizer knows.
    step "$tool" 110 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --tool "$tool" \
      --kernel-name kns=langguide "${pytest[@]}" tests/losses/test_losses.py -k "test_edge_shapes and fused and cuda"
  done
}

stage_losses() {
  step benchmark 450 "$python" benchmarks/bench_losses.py --device "$device" --quick --out "$out"
}

stage_scripts() {
  local line words short=()
  if [[ $device == cpu ]]; then short=(--epochs 1 --limit 128 --image-size 8); fi
  rm -rf "$runs/scripts"
  for line in "${experiments[@]}"; do
    read -ra words <<<"$line"
    step "$line" 240 "$python" "exp_${words[0]}.py" "${words[@]:1}" "${short[@]}" --device "$device" --out "$runs/scripts"
  done
}

stage_speed() {
  step plain 180 "$python" benchmarks/bench_train.py --device "$device" --quick --out "$out"
  step graph 120 "$python" benchmarks/bench_train.py --device "$device" --quick --cuda-graph --out "$out"
  step compiled 300 "$python" benchmarks/bench_train.py --device "$device" --quick --compile --out "$out"
}

# It cannot finish in one stage, so it passes if it has trained an epoch when it is stopped.
stage_cells() {
  local small=()
  if [[ $device == cpu ]]; then small=(--preset small --epochs 1 --limit 200); fi
  step reproduce "$([[ $device == cuda ]] && echo 450 || echo 60)" env PYTHON="$python" \
    scripts/reproduce.sh --device "$device" --data "$data" --out "$runs/cells" "${small[@]}"
}

for stage in "${stages[@]}"; do
  if [[ $stage == prepare ]]; then
    stage_prepare || exit
    continue
  fi
  deadline=$((SECONDS + 450))
  export HF_HUB_OFFLINE=1
  machine=$("$python" -c "
import sys, torch
if '$device' == 'cuda' and not torch.cuda.is_available():
    sys.exit('error: torch sees no GPU; --cpu rehearses without one')
print(torch.cuda.get_device_name() if '$device' == 'cuda' else 'CPU', 'torch ' + torch.__version__, sep=', ')") || exit
  mkdir -p "$out"
  printf '## %s\n\n%s, commit %s.\n\n| Step | Result | Seconds | Last line |\n| --- | --- | --- | --- |\n' \
    "$stage" "$machine" "$(git describe --always --dirty 2>/dev/null || echo unknown)" >>"$report"
  "stage_$stage"
  echo >>"$report"
done
exit "$failed"
