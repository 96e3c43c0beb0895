# shellcheck shell=sh
# Set-up shared by the scripts in this folder. After `. "$(dirname "$0")/setup.sh"` they have:
#
#   $root                    the checkout
#   need NAME...             install those of these system packages that are missing (`is_here` lists the names)
#   environment FLAG...      bring .venv up to uv.lock and put it on PATH; the flags are those of `uv sync`
#   check NAME COMMAND...    run it and go on; `finish` then names those that failed, and exits
#
# `need` and `environment` are quick and silent when there is nothing to do.

root=$(dirname "$(dirname "$(readlink -f "$0")")")

say() { printf '%s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

failed=
check() {
    name=$1
    shift
    say "== $name"
    "$@" || failed="$failed, $name"
}

finish() {
    [ -z "$failed" ] || die "Failed:${failed#,}"
    say "All checks passed."
}

# Sets $python, keeping to that of an existing .venv.
find_python() {
    for python in "$root/.venv/bin/python" python3 python3.14 python3.13 python3.12 python3.11; do
        python=$("$python" -c 'import sys; print(sys.executable); sys.exit(sys.version_info < (3, 11))' 2>/dev/null) &&
            return
    done
    die "chunkfs needs Python 3.11 or later, and none is on PATH."
}

loads() { "$python" -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1])' "$1" 2>/dev/null; }

is_here() {
    case $1 in
        libfuse) is_here libfuse3 || is_here libfuse2 ;;
        libfuse3) { loads libfuse3.so.3 || loads libfuse3.so.4; } && has fusermount3 ;;
        libfuse2) loads libfuse.so.2 && has fusermount ;;
        pip) "$python" -m pip --version >/dev/null 2>&1 || "$python" -c 'import ensurepip' 2>/dev/null ;;
        nginx) has nginx || [ -x /usr/sbin/nginx ] ;;
        jdk) has javac ;;
        lz4-java) [ -e /usr/share/java/lz4-java.jar ] || [ -e /usr/lib/java/lz4-java.jar ] ;;
        imagej) [ -e /usr/share/java/ij.jar ] ;;
        chromium) { has chromium || has chromium-browser; } && has chromedriver ;;
        compiler) has c++ && "$python" -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null ;;
        *) has "$1" ;; # a program in a package of its own name, such as git or bindfs
    esac
}

packages_of() {
    case $1:$2 in
        apt-get:libfuse | apt-get:libfuse3) echo fuse3 ;;
        apt-get:libfuse2) echo libfuse2 ;;
        apt-get:jdk) echo default-jdk-headless ;;
        apt-get:lz4-java) echo liblz4-java ;;
        apt-get:imagej) echo libij-java ;;
        apt-get:hexdump) echo bsdextrautils ;;
        apt-get:chromium) echo chromium chromium-driver ;;
        apt-get:compiler) echo g++ python3-dev ;;
        dnf:libfuse | dnf:libfuse3) echo fuse3 fuse3-libs ;;
        dnf:libfuse2) echo fuse fuse-libs ;;
        dnf:jdk) echo java-devel ;;
        dnf:hexdump) echo util-linux ;;
        dnf:chromium) echo chromium chromedriver ;;
        dnf:compiler) echo gcc-c++ python3-devel ;;
        *:setpriv) echo util-linux ;;
        *:pip) echo python3-pip ;;
        *) echo "$2" ;;
    esac
}

# install_command MANAGER PREFIX NAME...
install_command() (
    manager=$1 sudo=$2 packages=
    shift 2
    for name; do packages="$packages $(packages_of "$manager" "$name")"; done
    if [ "$manager" = dnf ]; then
        echo "${sudo}dnf install -y$packages"
        return
    fi
    printf %s "${sudo}apt-get update; ${sudo}apt-get install -y --no-install-recommends$packages"
    # Debian starts a server that it installs, now and at each boot. The tests start their own.
    case "$packages " in *" nginx "*) printf %s "; ${sudo}service nginx stop; ${sudo}update-rc.d nginx disable" ;; esac
)

missing_of() (
    for name; do is_here "$name" || printf ' %s' "$name"; done
)

is_agreed() {
    [ -t 0 ] && has sudo || return 1
    printf 'Run it now? [y/N] ' >&2
    read -r answer && case $answer in [yY] | [yY]es) ;; *) false ;; esac
}

# shellcheck disable=SC2086  # $missing is a list of words
need() {
    find_python
    missing=$(missing_of "$@")
    [ -n "$missing" ] || return 0
    sudo="sudo "
    [ "$(id -u)" != 0 ] || sudo=
    if has apt-get; then
        install=$(install_command apt-get "$sudo" $missing)
    elif has dnf; then
        install=$(install_command dnf "$sudo" $missing)
    else
        say "Missing:$missing. Neither apt-get nor dnf is here, so install your system's equivalent and try again."
        die "On Debian it is: $(install_command apt-get "$sudo" $missing)"
    fi
    say "Missing:$missing. The command to install that is:"
    say "    $install"
    [ -z "$sudo" ] || is_agreed || die "Run it, or ask an administrator to, and try again."
    DEBIAN_FRONTEND=noninteractive PATH=$PATH:/usr/sbin:/sbin sh -c "$install" >&2 || true
    missing=$(missing_of "$@")
    [ -z "$missing" ] || die "Still missing:$missing. See the messages above."
}

# Sets $uv. Where there is none, pip puts the locked version in .uv/, apart from the environment that it manages.
find_uv() {
    for uv in "$root/.uv/bin/uv" "$root/.venv/bin/uv" uv; do
        "$uv" --version >/dev/null 2>&1 && return
    done
    need pip
    say "Installing uv in $root/.uv"
    mkdir -p "$root/.uv"
    echo '*' >"$root/.uv/.gitignore"
    pip_python=$python
    if ! "$python" -m pip --version >/dev/null 2>&1; then
        "$python" -m venv "$root/.uv/pip"
        pip_python=$root/.uv/pip/bin/python
    fi
    version=$(sed -n '/^name = "uv"$/ { n; s/^version = "\(.*\)"$/\1/p; }' "$root/uv.lock")
    PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 PIP_USER=0 "$pip_python" -m pip install --quiet --upgrade \
        --disable-pip-version-check --only-binary :all: --target "$root/.uv" "uv==$version" >&2 ||
        die "pip could not install uv. Put uv on PATH and try again."
    uv=$root/.uv/bin/uv
}

environment() {
    find_python
    find_uv
    # --inexact, so that a script with few needs leaves in place what another has installed.
    set -- env -u VIRTUAL_ENV UV_PROJECT_ENVIRONMENT="$root/.venv" \
        "$uv" sync --project "$root" --python "$python" --frozen --inexact "$@"
    if [ ! -x "$root/.venv/bin/chunkfs" ] || ! "$@" --check >/dev/null 2>&1; then
        say "Setting up $root/.venv"
        "$@" --compile-bytecode --quiet || die "uv could not set up $root/.venv. See the messages above."
    fi
    PATH=$root/.venv/bin:$PATH
}
