#!/usr/bin/env bash
# Boots Linux on an emulated Sapphire Rapids, runs one command there, and ends with its output and its status.
#
#   tools/run_in_bochs.sh FOLDER ROOT COMMAND...
#
# FOLDER keeps the emulator between runs. ROOT is the guest's whole file system, and needs BusyBox.
set -euo pipefail

folder=$1 root=$2
shift 2
host=$folder/host
libraries=$host/usr/lib/x86_64-linux-gnu
loader=("$libraries/ld-linux-x86-64.so.2" --library-path "$libraries")

if [ ! -e "$host/complete" ]; then
    "$(dirname "$0")/debian_root.sh" "$host" amd64 bochs bochs-term bochsbios vgabios isolinux syslinux-common \
        xorriso linux-image-cloud-amd64
    touch "$host/complete"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cat > "$root/init" <<END
#!/usr/bin/busybox sh
set -o pipefail
export PATH=/usr/bin
busybox mount -t proc proc /proc
busybox mount -t sysfs sysfs /sys
busybox mount -t devtmpfs dev /dev
busybox stty -onlcr
$(for word in "$@"; do printf "'%s' " "${word//\'/\'\\\'\'}"; done) < /dev/null 2>&1 | busybox cat
echo "exit status \$?"
busybox stty -onlcr # returns once all is sent
busybox reboot -f
END
chmod +x "$root/init"

mkdir -p disc/isolinux
(cd "$root" && find . | usr/bin/busybox cpio -o -H newc 2> /dev/null) > disc/initrd
cp "$host"/boot/vmlinuz-* disc/vmlinuz
cp "$host"/usr/lib/{ISOLINUX/isolinux.bin,syslinux/modules/bios/ldlinux.c32} disc/isolinux
# Linux does not boot with Bochs's ACPI or its FSRM (580), and its AMX (600) takes signed bytes for unsigned.
# A reboot or a panic becomes a triple fault, which ends the emulator.
cat > disc/isolinux/isolinux.cfg <<END
default linux
label linux
  kernel /vmlinuz
  append initrd=/initrd console=ttyS0,115200 loglevel=1 acpi=off clearcpuid=580,600 mitigations=off nokaslr no5lvl cryptomgr.notests reboot=t panic=-1
END
"${loader[@]}" "$host/usr/bin/xorriso" -report_about SORRY -as mkisofs -quiet -o disc.iso -b isolinux/isolinux.bin \
    -no-emul-boot -boot-load-size 4 -boot-info-table disc 2> /dev/null

cat > bochsrc <<END
megs: 1536
cpu: model=sapphire_rapids, ips=200000000, reset_on_triple_fault=0
romimage: file="$host/usr/share/bochs/BIOS-bochs-latest"
vgaromimage: file="$host/usr/share/vgabios/vgabios.bin"
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=output
display_library: term
speaker: enabled=0
sound: driver=dummy
clock: sync=none
panic: action=fatal
log: log
error: action=ignore
END
touch output
# Its display needs a terminal, which `script` gives it.
LTDL_LIBRARY_PATH=$libraries/bochs/plugins TERM=xterm SHELL=$BASH \
    script -qfc "exec $(printf '%q ' "${loader[@]}" "$host/usr/bin/bochs-bin") -q -f bochsrc" screen < /dev/null > /dev/null &
emulator=$!
trap 'kill $emulator 2> /dev/null || true; rm -rf "$work"' EXIT
# It then draws on a terminal of its own, and would stop once that is full.
until display=$(grep -so '/dev/pts/[0-9]*"' screen) || ! kill -0 $emulator; do sleep 1; done
(stty raw -echo && cat) < "${display%\"}" &> /dev/null &
tail -c +1 -f --pid=$emulator output

status=$(sed -n 's/.*exit status \([0-9]*\)$/\1/p' output | tail -1)
[ -n "$status" ] || { echo "the guest ended before its command did:"; tail log; exit 1; } >&2
exit "$status"
