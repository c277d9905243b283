#!/bin/sh
# dist.sh BUILD FOLDER: make FOLDER and FOLDER.tar.gz, which run wherever they are put.
set -eu
folder=$2
rm -rf "$folder" "$folder.tar.gz"
# A unit needs one fixed place; it names the one that the manual suggests.
"$(dirname "$0")/install.sh" "$1" "$folder" ""
sed -i 's|^ExecStart=|&/opt/bulkhead|' "$folder/lib/systemd/system/bulkhead.service"
each_binary() {
    find "$folder" -type f \( -path '*/bin/bulkhead*' -o -path '*/libexec/bulkhead*' \
        -o -name 'libbulkhead.so*' \) -exec "$@" {} +
}
each_binary strip --strip-debug

# The C and C++ runtimes are the host's: NVIDIA's libraries may need newer ones than ours.
hosts_own='/(ld-linux[^/]*|lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s))\.so'
each_binary ldd | awk '$2 == "=>" { print $3 }' | sort -u |
    grep -Ev "$hosts_own" | while read -r library; do
    # ldd may already see the copy, through the programs' rpath.
    [ "$library" -ef "$folder/lib/$(basename "$library")" ] && continue
    install -m 644 "$library" "$folder/lib"
    package=$(dpkg-query -S "*/$(basename "$library")" 2>/dev/null | sed 's/:.*//; q')
    if [ -f "/usr/share/doc/$package/copyright" ]; then
        install -D -m 644 "/usr/share/doc/$package/copyright" \
            "$folder/share/doc/bulkhead/licences/$package"
    fi
done

tar -C "$(dirname "$folder")" --owner=0 --group=0 -czf "$folder.tar.gz" "$(basename "$folder")"
echo "$folder.tar.gz"
