#!/bin/sh
# unpack-packages.sh FOLDER PACKAGE...: Debian packages' files, without the servers that installing
# them would start.
set -eu
mkdir -p "$1"
cd "$1"
shift
if ! command -v dpkg-deb >/dev/null; then
    echo "This is no Debian system; put the equivalents of these on the PATH: $*" >&2
    exit 0
fi
[ "$(id -u)" = 0 ] && as_root= || as_root=sudo
for package; do
    [ ! -d "usr/share/doc/$package" ] || continue
    echo "Unpacking $package"
    if ! apt-get download -qq "$package" 2>/dev/null; then
        $as_root apt-get update -qq
        apt-get download -qq "$package"
    fi
    dpkg-deb --extract "$package"_*.deb .
    rm "$package"_*.deb
done
