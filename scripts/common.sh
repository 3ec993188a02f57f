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
    for file in expected/*.npy; do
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

# await WHAT COMMAND...: waits until the command succeeds, for as long as `job` lives, which its timeout bounds.
await() {
    until "${@:2}"; do
        kill -0 "$job" || fail "the job has ended before $1"
        sleep 0.01
    done
}

# ranks_below PID: the ranks that this process has started, however deep.
ranks_below() {
    local child
    for child in $(pgrep -P "$1"); do
        if grep -qzE '^(FABRIC|PMIX)_RANK=' "/proc/$child/environ" 2>/dev/null; then echo "$child"; else ranks_below "$child"; fi
    done
}

# start COMMAND...: starts a job in the background. Once it solves, sets `job` and `ranks`.
start() {
    shared_memory=$(ls /dev/shm)
    : >log
    timeout --kill-after=5 120 "$@" >log 2>&1 </dev/null &
    job=$!
    await "it solved: $*" grep -q '^solving' log
    mapfile -t ranks < <(ranks_below "$job")
}

# ended NAME: waits for the job, sets `status`, and checks that it leaves no process and no shared memory.
ended() {
    local try rank left
    status=0
    wait "$job" 2>/dev/null || status=$?
    [ $status != 124 ] || fail "$1: the job hung"
    for try in {1..120}; do
        left=$(comm -13 <(echo "$shared_memory") <(ls /dev/shm))
        for rank in "${ranks[@]}"; do left+=$(ps -o stat= -p "$rank" | grep -v Z || true); done
        [ -n "$left" ] || return 0
        sleep 0.1
    done
    fail "$1: after $try tries, this is left: $left"
}
