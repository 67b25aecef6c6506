#!/usr/bin/env bash
# Installs the library, its header, a pkg-config file and the licences under PREFIX.
# It builds the library unless LIBRARY names a libfmha_c.so. DESTDIR stages the files for a package.
set -euo pipefail

if (($# < 1 || $# > 2)); then
  echo "usage: $0 PREFIX [LIBRARY]" >&2
  exit 2
fi
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
prefix=$(realpath --canonicalize-missing --no-symlinks "$1")
root=${DESTDIR:-}$prefix
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$here/../../Cargo.toml")

build() {
  cd "$here"
  cargo build --release --locked --message-format json-render-diagnostics |
    grep -o '[^"]*/libfmha_c\.so'
}
library=${2:-$(build)}

install -D -m 755 "$library" "$root/lib/libfmha.so.1"
ln -sf libfmha.so.1 "$root/lib/libfmha.so"
install -D -m 644 -t "$root/include" "$here/include/fmha.h"
install -D -m 644 -t "$root/share/licenses/fmha" "$here"/../../LICENSE-{APACHE,MIT}
install -D -m 644 /dev/stdin "$root/lib/pkgconfig/fmha.pc" <<EOF
prefix=${prefix// /\\ }
includedir=\${prefix}/include
libdir=\${prefix}/lib

Name: fmha
Description: Fused attention for LLM inference
Version: $version
Cflags: -I\${includedir}
Libs: -L\${libdir} -lfmha
EOF
echo "installed fmha $version in $root"
