#!/usr/bin/env bash
# Unpacks Debian's packages, with all that they depend on, into a folder. It installs nothing on the system.
#
#   tools/debian_root.sh FOLDER ARCHITECTURE PACKAGE...
#
# They come from the mirror that this system's apt uses, so it must be Debian 12 or later.
set -euo pipefail

root=$1 architecture=$2
shift 2
suite=trixie # the first with a Bochs that has AVX-VNNI and BF16
apt=(apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures="$architecture"
    -o APT::Sandbox::User="$(id -un)" -o Acquire::Languages=none
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
    -o Dir::Etc::SourceList="$root/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null)

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p) ||
    { echo "apt has no Debian mirror among its sources" >&2; exit 1; }
mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" > "$root/apt/sources.list"
"${apt[@]}" --error-on=any update
"${apt[@]}" install --download-only --no-install-recommends base-files "$@"
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
        tar -x -C "$root" --keep-directory-symlink --exclude=./usr/share/{doc,icons,locale,man} --exclude=./usr/lib/modules
done
rm -r "$root/apt"
