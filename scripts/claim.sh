#!/usr/bin/env bash
# One of the papers' largest claims, at their own settings: claim.sh celeba|cars|cifar10 [FLAGS]
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

name=${flags[0]:?give celeba, cars or cifar10}
own=(--scale recipe ${list:+--list} ${cost:+--cost} ${JOBS:+--jobs "$JOBS"})
if [[ $name == cars ]]; then
  own+=(--images "$data/stanford_cars/cars_train")
  if [[ -d $data/stanford_cars || ! $list ]]; then
    "${module[@]}" scripts.cars_labels "$data/stanford_cars" "$out/cars.csv"
    own+=(--dataset "$out/cars.csv")
  fi
fi
exec "${langguide[@]}" verify "$name" "${own[@]}" "${flags[@]:1}"
