#!/bin/bash
# Install the C library and the libfabric provider.
set -euo pipefail

usage() {
    cat <<'END'
usage: install.sh [--from DIR] [--prefix] PREFIX

Copies what `cargo build --release --workspace` made into PREFIX:

  include/eagerlink.h
  lib/libeagerlink.so.N, its link lib/libeagerlink.so, lib/libeagerlink.a, lib/pkgconfig/eagerlink.pc
  lib/libfabric/libeagerlink-fi.so

  --from DIR   where the libraries are (default: release/ in cargo's target folder)

DESTDIR, if set, goes before every path that is written.
END
}
die() { echo "install: $*" >&2; exit 1; }

here=$(dirname "$(realpath "$0")")
from=${CARGO_TARGET_DIR:-$here/../../target}/release
prefix=''
while [ $# -gt 0 ]; do
    case $1 in
        -h | --help) usage; exit 0 ;;
        --from) [ $# -ge 2 ] || die "--from needs a folder"; from=$2; shift ;;
        --prefix) ;;
        --prefix=*) set -- "$1" "${1#*=}" "${@:2}" ;;
        -*) die "unknown option $1 (try --help)" ;;
        *) [ -z "$prefix" ] || die "one prefix only (try --help)"; prefix=$1 ;;
    esac
    shift
done
[ -n "$prefix" ] || die "no prefix (try --help)"
prefix=$(realpath --canonicalize-missing --no-symlinks -- "$prefix")
[[ $prefix != *[$'\n$#\\"\'']* ]] || die "pkg-config cannot name a prefix with any of \$ # \\ \" ' or a newline"
for library in libeagerlink.so libeagerlink.a libeagerlink_provider.so; do
    [ -f "$from/$library" ] || die "no $from/$library; run cargo build --release --workspace"
done

soname=$(sed -n 's/^const SONAME: &str = "\(.*\)";/\1/p' "$here/build.rs")
root=${DESTDIR:-}$prefix
install -D -m 644 "$here/include/eagerlink.h" "$root/include/eagerlink.h"
install -D -m 755 "$from/libeagerlink.so" "$root/lib/$soname"
ln -sf "$soname" "$root/lib/libeagerlink.so"
install -D -m 644 "$from/libeagerlink.a" "$root/lib/libeagerlink.a"
install -D -m 755 "$from/libeagerlink_provider.so" "$root/lib/libfabric/libeagerlink-fi.so"

version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$here/../../Cargo.toml")
description=$(<"$here/eagerlink.pc.in")
description=${description/@VERSION@/"$version"}
printf '%s\n' "${description/@PREFIX@/"${prefix// /\\ }"}" |
    install -D -m 644 /dev/stdin "$root/lib/pkgconfig/eagerlink.pc"
echo "installed eagerlink $version in $root"
