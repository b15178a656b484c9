#!/usr/bin/env bash
# Table 9: ResNet-18 and a ViT on ImageNet100.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table9
finish table9
