#!/usr/bin/env bash
# Table 1: IID and OOD generalisation, and sample efficiency.
# shellcheck source=scripts/lib.sh
source "$(dirname -- "$0")/lib.sh"

runs_of table1
finish table1
