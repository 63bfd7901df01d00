#!/usr/bin/env bash
# Lints this repository from any working directory. Extra arguments go to the lint, and
# the directory is left unchanged so that relative paths among them keep their meaning.
set -euo pipefail

here=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd -P)
exec "${PYTHON:-python3}" "$here/check_torch_boundary.py" "$here/../.." \
    --allowlist "$here/torch_boundary_allowlist.txt" "$@"
