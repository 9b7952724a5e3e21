#!/usr/bin/env bash
# Builds both images from the Dockerfile and runs them, with no container engine and no image registry.
# Needs root, buildah, debootstrap and iproute2 on Debian, and about 4 GB under $TMPDIR, which it gives back.
#
#   PYTHON  the interpreter to put in the stand-in base: a self-contained one, as from pyenv or uv
#   BASE    an image to pull and use instead of the stand-in
set -euo pipefail
cd "$(dirname "$0")/.."

fail() { echo "image-test: $*" >&2; exit 1; }
step() { echo "== $*"; }

[ "$(id -u)" = 0 ] || fail "run this as root"
for program in buildah debootstrap ip unshare; do
    command -v "$program" >/dev/null || fail "$program is missing; apt-get install buildah debootstrap iproute2"
done

# In a mount namespace of its own, no mount can outlive the test.
if [ -z "${IMAGE_TEST_WORK:-}" ]; then
    IMAGE_TEST_WORK=$(mktemp -d)
    export IMAGE_TEST_WORK
    trap 'rm -rf --one-file-system "$IMAGE_TEST_WORK"' EXIT
    chmod 755 "$IMAGE_TEST_WORK"
    nice -n 19 unshare --mount deploy/image-test.sh
    exit
fi

work=$IMAGE_TEST_WORK
export BUILDAH_ISOLATION=chroot TMPDIR=$work
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)

make_base() {
    local root=$work/base prefix suite container
    prefix=$("${PYTHON:-.venv/bin/python}" -c 'import sys; print(sys.base_prefix)')
    [ "$prefix" != /usr ] || fail "set PYTHON to a self-contained interpreter, or BASE to an image"
    # The host's release, because the interpreter is linked against its libraries.
    suite=$(sed -n "s/^VERSION_CODENAME=//p" /etc/os-release)
    debootstrap --variant=minbase --include=ca-certificates,libsqlite3-0,libffi8,libexpat1 "$suite" "$root" \
        >"$work/debootstrap.log" 2>&1 || fail "debootstrap failed: $(tail "$work/debootstrap.log")"
    rm -rf "$root"/var/cache/apt/archives/*.deb
    tar -C "$prefix" --exclude=__pycache__ --exclude='python3*/test' --exclude='site-packages/*' --exclude='*.a' \
        --exclude=EXTERNALLY-MANAGED -c bin lib | tar -C "$root/usr/local" -x
    chroot "$root" ldconfig
    chroot "$root" /usr/local/bin/python3 -m ensurepip >"$work/pip.log" 2>&1 || fail "no pip: $(cat "$work/pip.log")"
    # The build must reach the package index the way this host does.
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
    [ ! -f /etc/pip.conf ] || cp /etc/pip.conf "$root/etc/"

    container=$("${buildah[@]}" from scratch)
    "${buildah[@]}" add --quiet "$container" "$root" /
    "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
        --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt "$container"
    "${buildah[@]}" commit --quiet --rm "$container" stand-in >/dev/null
    rm -rf --one-file-system "$root"
}

# Prints the name of a container made from the stage. The docker format, because OCI's has no health check.
build() {
    "${buildah[@]}" build --format docker --build-arg "BASE=$BASE" --target "$1" --tag "unstall-$1" . \
        >"$work/build.log" 2>&1 || fail "the $1 image did not build: $(tail -n 30 "$work/build.log")"
    "${buildah[@]}" from --pull-never "unstall-$1"
}

# Prints a list from a container's image configuration, one item a line.
configured() { "${buildah[@]}" inspect --format "{{range .Docker.Config.$2}}{{println .}}{{end}}" "$1"; }

if [ -z "${BASE:-}" ]; then
    step "a stand-in base"
    make_base
    BASE=stand-in
fi

step "build"
sidecar=$(build sidecar)
redirect=$(build redirect)
mapfile -t serve < <(configured "$sidecar" Entrypoint; configured "$sidecar" Cmd)
mapfile -t healthcheck < <(configured "$sidecar" Healthcheck.Test | tail -n +2)
mapfile -t load_rules < <(configured "$redirect" Entrypoint)

mapfile -t environment < <(configured "$sidecar" Env)
user=$("${buildah[@]}" inspect --format '{{.Docker.Config.User}}' "$sidecar")

# From here on there is no network but a loopback that the containers share, as in a pod.
touch "$work/net"
unshare --net="$work/net" ip link set lo up
in_pod=(nsenter --net="$work/net")

step "non-root"
[ "$("${in_pod[@]}" "${buildah[@]}" run --network host "$sidecar" id -un)" = unstall ] || fail "not run as unstall"

# `buildah run` has to write to the root, so the rest runs in a plain chroot, with the image's user and variables.
step "a read-only root and one volume"
root=$("${buildah[@]}" mount "$sidecar")
volume=$work/volume
cp -a "$root/var/lib/unstall" "$volume"
echo "127.0.0.1 localhost" >"$root/etc/hosts"
mount --bind -o ro "$root" "$root"
mount --bind "$volume" "$root/var/lib/unstall"
mount --bind /dev "$root/dev"
mount -t proc proc "$root/proc"
as_unstall=("${in_pod[@]}" chroot --userspec="$user" "$root" env -i "${environment[@]}")
run() { "${as_unstall[@]}" "$@"; }
as_agent() { chroot --userspec=1000:8877 "$root" "$@"; }
run touch /var/lib/unstall/written
rm "$volume/written"
! run touch /tmp/written 2>/dev/null || fail "the root is not read-only"

step "bytecode"
run python -c '
import importlib.util, os, pathlib, sys
sources = [pathlib.Path(os.__file__).with_name("ssl.py"), *pathlib.Path(sys.prefix, "lib").rglob("*.py")]
missing = [str(path) for path in sources if not os.path.exists(importlib.util.cache_from_source(path))]
sys.exit(f"not compiled: {missing[:5]}" if missing else 0)'

step "unstall demo"
run unstall demo

step "serve, configured by UNSTALL_*, and its health check"
! run "${healthcheck[@]}" 2>/dev/null || fail "the health check passes with no proxy"
"${as_unstall[@]}" UNSTALL_LISTEN=127.0.0.1:9977 "${serve[@]}" >"$work/serve.log" 2>&1 &
server=$!
trap 'kill "$server"' EXIT
for _ in $(seq 60); do
    run "${healthcheck[@]}" 2>/dev/null && break
    sleep 1
done
run "${healthcheck[@]}" || fail "the proxy is not healthy: $(cat "$work/serve.log")"
run python -c 'import socket; socket.create_connection(("127.0.0.1", 9977))'
run unstall status

step "the agent's user reads the certificate and the bundle, and nothing private"
as_agent grep -q CERTIFICATE /var/lib/unstall/trust/ca.pem
as_agent grep -q CERTIFICATE /var/lib/unstall/trust/bundle.pem
grep -q "PRIVATE KEY" "$volume/private/ca.key"
others=$(as_agent find /var/lib/unstall ! -readable -prune -o -type f ! -name '*.pem' -print)
[ -z "$others" ] || fail "another user can read $others"
! grep -rq "PRIVATE KEY" "$volume/trust" "$volume"/*.pem || fail "a key is among the public files"

step "SIGTERM"
kill "$server"
trap - EXIT
wait "$server" || fail "the proxy exited with $?: $(cat "$work/serve.log")"

step "the init container loads the redirect"
init=("${in_pod[@]}" "${buildah[@]}" run --network host --cap-add CAP_NET_ADMIN "$redirect")
"${init[@]}" "${load_rules[@]}"
"${init[@]}" nft list table inet unstall | grep "redirect to :8879"

step "pinned versions"
run python -c '
import importlib.metadata, re, sys
plain = lambda text: re.sub("[-_.]", "-", text).lower()
pins = {plain(pin) for pin in re.findall(r"^\S+==[^\s;]+", sys.argv[1], re.M)}
installed = (f"{each.name}=={each.version}" for each in importlib.metadata.distributions() if each.name != "unstall")
loose = [package for package in installed if plain(package) not in pins]
sys.exit(f"missing from constraints.txt: {loose}" if loose else 0)' "$(cat constraints.txt)"

echo "image-test: passed; /opt/unstall takes $(du -sm "$root/opt/unstall" | cut -f1) MiB"
