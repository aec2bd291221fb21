#!/bin/bash
# Sourced by the rig's scripts. Builds into a cache folder that is named after the sources' contents.

rig=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
die() { echo "mlx5 rig: $*" >&2; exit 125; }

sources_id=$(cat "$rig"/build.sh "$rig"/*.h "$rig"/*/*.[ch] | sha256sum | cut -c1-16)
built=${MLX5_RIG_CACHE:-${CARGO_TARGET_DIR:-$rig/../../target}/mlx5-rig}/$sources_id
mkdir -p "$built" || die "cannot create $built"

# compile OUTPUT ARGUMENT...: the rename keeps two scripts that start together from seeing half a file.
compile() {
    local output=$1
    shift
    "${CC:-cc}" -std=gnu17 -D_GNU_SOURCE -U_FORTIFY_SOURCE -O2 -g -fno-plt -Wall -Wextra -Werror \
        -o "$output.$$" "$@" || die "cannot build ${output##*/}; it needs a C compiler and libibverbs-dev"
    mv "$output.$$" "$output"
}

# build NAME ARGUMENT...: as compile, but once.
build() { [ -e "$built/$1" ] || compile "$built/$1" "${@:2}"; }
