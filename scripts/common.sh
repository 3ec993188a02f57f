# shellcheck shell=bash
# What the scripts share. They take the path of a `pentago` with all fabrics, and work in a scratch folder.

set -euo pipefail
pentago=$(realpath "${1:?usage: $0 PATH_TO_PENTAGO}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# Four open quadrants and full blocks, with the largest payloads.
# shellcheck disable=SC2034 # The scripts that source this use it.
solve=("$pentago" solve 62267117 --save 32 --level 1 --schedule lines --deliveries plain --dir out)
"$pentago" solve 62267117 --save -1 --dir expected >/dev/null 2>&1

fail() {
    cat log* >&2
    echo "FAILED: $1" >&2
    exit 1
}

# agrees NAME: checks that `out` has the counts and samples of one process, and removes it.
agrees() {
    local file
    for file in expected/*; do
        cmp -s "$file" "out/${file#*/}" || fail "$1: ${file#*/} differs"
    done
    [ -s out/slice-32.pentago ] || fail "$1: no slice was saved"
    echo "ok: $1: $(grep -h 'ranks of' log*)"
    rm -rf out log*
}

# passes NAME COMMAND...
passes() {
    timeout --kill-after=5 120 "${@:2}" >log 2>&1 </dev/null || fail "$1"
    agrees "$1"
}

# refuses NAME MESSAGE COMMAND...: the job must end soon, with the message and no results.
refuses() {
    local status=0
    timeout --kill-after=5 30 "${@:3}" >log 2>&1 </dev/null || status=$?
    case $status in 0 | 124 | 137) fail "$1: status $status" ;; esac
    grep -q -- "$2" log || fail "$1: no word of '$2'"
    [ ! -e out ] || fail "$1: something was written"
    echo "ok: $1: $(grep -m1 -- "$2" log)"
    rm log
}
