#!/bin/sh
# Plays each tool that needs hardware or a service, according to the name that it is called by.
here=/run/box kept=/var/lib/cloud tool=${0##*/}
. "$here/facts"
utilization=0 memory_used=0 apps=
[ ! -e "$here/load" ] || . "$here/load"
for last; do :; done

fail() { echo "$2" >&2; exit "$1"; }
need_root() { [ "$(id -u)" = 0 ] || fail "$1" "$tool: Permission denied"; }

each_gpu() {
    index=0
    while [ "$index" -lt "$count" ]; do "$@"; index=$((index + 1)); done
}

query_row() {
    row=
    for field in $fields; do
        case $field in
            name | gpu_name) value=$gpu ;;
            index) value=$index ;;
            count) value=$count ;;
            driver_version) value=$driver ;;
            compute_cap) value=$capability ;;
            memory.total) value=$mib${units:+ MiB} ;;
            memory.free) value=$((mib - memory_used))${units:+ MiB} ;;
            memory.used) value=$memory_used${units:+ MiB} ;;
            utilization.gpu) value=$utilization${units:+ %} ;;
            *) echo "Field \"$field\" is not a valid field to query."; exit 2 ;;
        esac
        row=${row:+$row, }$value
    done
    echo "$row"
}
list_row() { echo "GPU $index: $gpu (UUID: GPU-0000000$index)"; }
table_row() { echo "|   $index  $gpu    On  |    0MiB / ${mib}MiB |    0%    Default |"; }
rocm_rows() {
    printf 'GPU[%s]\t\t: Card Series: \t\t%s\n' "$index" "$gpu"
    printf 'GPU[%s]\t\t: Card Vendor: \t\tAdvanced Micro Devices, Inc. [AMD/ATI]\n' "$index"
}

power() {
    [ -z "$container" ] || fail 1 "System has not been booted with systemd as init system (PID 1). Can't operate."
    need_root 1
    : >"$here/power-$1"
}

# A disk is a sparse file, and its files are in the folder of the same name.
own_disk() { cut -d ' ' -f 1 "$kept/disks" | grep -qxF -- "$1" || fail 4 "$tool: $1: no such device"; }
has_filesystem() { [ "$(head -c 4 "$1" | tr -d '\000')" = ext4 ]; }

case $tool in
nvidia-smi)
    [ "$vendor" = nvidia ] || fail 127 "sh: 1: nvidia-smi: not found"
    if [ "$driver" = broken ]; then
        echo "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
        exit 9
    fi
    [ "$count" -gt 0 ] || { echo "No devices were found"; exit 6; }
    fields= units=yes header=yes
    for word; do
        case $word in
            -L | --list-gpus) each_gpu list_row; exit ;;
            --query-compute-apps=pid,used_memory) for app in $apps; do echo "${app%:*}, ${app#*:}"; done; exit ;;
            --query-gpu=*) fields=$(echo "${word#*=}" | tr , ' ') ;;
            --format=*)
                case $word in *nounits*) units= ;; esac
                case $word in *noheader*) header= ;; esac ;;
        esac
    done
    if [ -n "$fields" ]; then
        [ -z "$header" ] || echo "$fields" | sed 's/ /, /g'
        each_gpu query_row
    else
        echo "| NVIDIA-SMI $driver             Driver Version: $driver     CUDA Version: $cuda     |"
        each_gpu table_row
    fi ;;
rocm-smi)
    [ "$vendor" = amd ] || fail 127 "sh: 1: rocm-smi: not found"
    [ "$driver" != broken ] || fail 1 "ERROR:root:Driver not initialized (amdgpu not found in modules)"
    echo "============ Product Info ============"
    each_gpu rocm_rows ;;
df)
    echo "Filesystem 1024-blocks Used Available Capacity Mounted on"
    echo "/dev/root $disk_kib $((disk_kib - free_kib)) $free_kib $((100 - 100 * free_kib / disk_kib))% /" ;;
lsblk)
    case $last in
        NAME,SERIAL) echo "/dev/root vol0"; cat "$kept/disks" 2>/dev/null ;;
        *) own_disk "$last"; echo "$last" ;;
    esac ;;
blkid) need_root 2; own_disk "$last"; has_filesystem "$last" || exit 2; echo filesystem ;;
blockdev) need_root 1; own_disk "$last"; stat -c %s "$last" ;;
mkfs.ext4)
    need_root 1
    own_disk "$last"
    printf ext4 1<>"$last"
    find "${last%.disk}" -mindepth 1 -delete ;;
mount)  # a link to the disk's folder, which is a mount point
    need_root 32
    own_disk "$1"
    has_filesystem "$1" || fail 32 "mount: $2: wrong fs type, bad option, bad superblock"
    rmdir "$2" && ln -s "${1%.disk}" "$2" ;;
umount) need_root 32; [ -L "$1" ] || fail 32 "umount: $1: not mounted."; rm "$1" && mkdir "$1" ;;
apt-get)
    need_root 100
    verb= names=
    while [ $# -gt 0 ]; do
        case $1 in
            -o) shift ;;
            -*) ;;
            *) if [ -z "$verb" ]; then verb=$1; else names="$names $1"; fi ;;
        esac
        shift
    done
    case $verb in update) exit ;; install) ;; *) fail 100 "E: Invalid operation $verb" ;; esac
    for name in $names; do
        case $name in no-such*) fail 100 "E: Unable to locate package $name" ;; esac
    done
    for name in $names; do
        echo "${name%%=*}" >>"$kept/packages"
        [ "$name" != openssh-server ] || ln -sf /usr/lib/stand_in.sh "$kept/sshd"
    done ;;
apt-mark)
    [ "$last" = showmanual ] || fail 100 "E: Invalid operation $last"
    { printf '%s\n' $base_packages; cat "$kept/packages" 2>/dev/null; } | sort -u ;;
sshd)
    [ -d /run/sshd ] || fail 255 "Missing privilege separation directory: /run/sshd"
    [ -s "$(sed -n 's/^HostKey //p' "$last")" ] || fail 1 "sshd: no hostkeys available -- exiting."
    : >"$here/sshd-wanted"
    exec /bin/sleep 86400 ;;
crontab)
    [ -z "$container" ] || fail 127 "sh: 1: crontab: not found"
    case $last in
        -l) cat "$kept/cron/table" 2>/dev/null || fail 1 "no crontab for $LOGNAME" ;;
        -) cat >"$kept/cron/table" ;;
        *) fail 1 "crontab: usage error" ;;
    esac ;;
poweroff | halt) power off ;;
reboot) power reboot ;;
systemctl)
    case " $* " in
        *" poweroff "* | *" halt "*) power off ;;
        *" reboot "*) power reboot ;;
        *) fail 1 "systemctl: not available on a simulated box" ;;
    esac ;;
shutdown)
    action=off minutes=1
    [ -z "$container" ] || power off
    need_root 1
    echo $$ >"$here/last-shutdown"  # a later call replaces or cancels this one
    for word; do
        case $word in -c) exit ;; -r) action=reboot ;; now | 0) minutes=0 ;; +*) minutes=${word#+} ;; esac
    done
    (sleep $((minutes * 60)) && [ "$(cat "$here/last-shutdown")" = $$ ] && power $action) >/dev/null 2>&1 & ;;
sleep)
    number=${1%[smhd]}
    case $1 in inf*) exec /bin/sleep "$1" ;; *) exec /bin/sleep "${number}e-3${1#"$number"}" ;; esac ;;
start.sh)  # the command of RunPod's own images, which starts sshd only if it has a key to authorise
    if [ -n "${PUBLIC_KEY:-}" ]; then
        mkdir -p "$HOME/.ssh"
        printf '%s\n' "$PUBLIC_KEY" >>"$HOME/.ssh/authorized_keys"
        : >"$here/sshd-wanted"
    fi
    exec /bin/sleep 86400 ;;
*) fail 1 "$tool: not available on a simulated box" ;;
esac
