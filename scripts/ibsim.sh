#!/usr/bin/env bash
# A simulated InfiniBand subnet (ibsim) under the real OpenSM, with no root and no adapter.
# Its state is in the current directory, so each directory can hold one.
#
#   ibsim.sh start NET_FILE               start it; scripts/fat-tree.py writes such files
#   ibsim.sh route ENGINE DIR [FLAG...]   run OpenSM once, and leave its dumps in DIR
#   ibsim.sh run COMMAND [ARG...]         run a program on a node of the subnet
#   ibsim.sh console LINE                 give the simulator a command, such as a fault
#   ibsim.sh stop
#
#   SIM_HOST       the node that programs run on (default: the first in the file)
#   SIM_TIMEOUT    the seconds that one program may take (default: 60)
#   SIM_LIFETIME   the seconds after which the simulator ends by itself (default: 3600)
#
# Debian packages: ibsim-utils, libumad2sim0, opensm and infiniband-diags.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
# With these set, ibsim's clients would use the network in place of local sockets.
unset IBSIM_SERVER_NAME IBSIM_SERVER_PORT

readonly state=.ibsim

fail() {
    echo "ibsim.sh: $*" >&2
    exit 1
}

is_running() {
    [[ -s $state/pid ]] && kill -0 "$(<$state/pid)" 2>/dev/null && [[ ! -e $state/ended ]]
}

# A client would wait without end for a simulator that is not there.
require_running() {
    is_running || fail "no simulator is running in $PWD"
}

prompts() {
    grep -o 'sim> ' $state/out | wc -l || true
}

await_prompt() {
    local deadline=$((SECONDS + ${SIM_TIMEOUT:-60}))
    until (($(prompts) >= $1)); do
        is_running || fail "ibsim has ended: $(tail -n 5 $state/err)"
        ((SECONDS < deadline)) || fail "ibsim does not answer"
        sleep 0.01
    done
}

start() {
    [[ -r $1 ]] || fail "cannot read $1"
    command -v ibsim >/dev/null || fail "ibsim is missing: install ibsim-utils"
    ! is_running || fail "a simulator is running in $PWD already"
    rm -rf $state
    mkdir $state
    mkfifo $state/console
    : >$state/out
    echo "eagerlink-$$-$RANDOM" >$state/name
    # ibsim's tables have a fixed size.
    local sizes
    read -ra sizes < <(awk '/^(Switch|Ca|Hca|Rt)[ \t]/ { nodes++; switches += /^S/; ports += $2 + 1 }
        END { print "-N", nodes + 1, "-S", switches + 1, "-P", ports + 1 }' "$1")
    # The console is opened for writing too, because ibsim spins at the end of its input.
    {
        IBSIM_SOCKNAME=$(<$state/name) timeout "${SIM_LIFETIME:-3600}" ibsim -s "${sizes[@]}" "$1" ||
            true
        : >$state/ended
    } <>$state/console >>$state/out 2>$state/err &
    echo $! >$state/pid
    await_prompt 1
}

run() {
    require_running
    local preload
    for preload in /usr/lib{/*,64,}/umad2sim/libumad2sim.so ""; do
        [[ ! -e $preload ]] || break
    done
    [[ -n $preload ]] || fail "libumad2sim.so is missing: install libumad2sim0"
    IBSIM_SOCKNAME=$(<$state/name) timeout --foreground "${SIM_TIMEOUT:-60}" \
        env LD_PRELOAD="$preload" "$@"
}

route() {
    require_running
    mkdir -p "$2"
    local dir
    dir=$(realpath "$2")
    # Log bit 0x40 turns on opensm.fdbs and opensm-lfts.dump.
    OSM_CACHE_DIR=$dir run opensm --once --routing_engine "$1" -D 0x43 \
        --log_file "$dir/opensm.log" --dump_files_dir "$dir" "${@:3}" >"$dir/opensm.out" 2>&1 ||
        fail "OpenSM failed: $(tail -n 5 "$dir/opensm.out")"
}

console() {
    require_running
    local seen size
    seen=$(prompts)
    size=$(stat -c %s $state/out)
    echo "$1" 1<>$state/console
    await_prompt $((seen + 1))
    tail -c +$((size + 1)) $state/out | sed '$s/sim> $//'
}

stop() {
    is_running || return 0
    echo Quit 1<>$state/console
    local deadline=$((SECONDS + 10))
    while is_running; do
        ((SECONDS < deadline)) || fail "ibsim does not stop"
        sleep 0.01
    done
}

case ${1-}:$# in
start:2 | console:2 | stop:1) "$@" ;;
route:[12] | run:1) fail "$1 needs more arguments" ;;
route:* | run:*) "$@" ;;
*)
    sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
    exit 2
    ;;
esac
