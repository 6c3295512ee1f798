# Sourced by the other scripts. It makes .venv if need be, and puts it first on the PATH.
# `prepare` installs vmplan there, and `prepare dev` its test and lint tools as well.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    for python in "${PYTHON:-python3}" python3.11 python3.12 python3.13 python3.14; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            return
        fi
    done
    echo "vmplan needs Python 3.11 or newer; set PYTHON to one" >&2
    return 1
}

prepare() {
    local venv=$root/.venv
    local stamp=$venv/installed-${1:-base}
    if [ ! -x "$venv/bin/pip" ]; then
        find_python
        "$python" -m venv --clear "$venv" >&2
    fi
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        echo "Installing into $venv ..." >&2
        "$venv/bin/pip" install --quiet --disable-pip-version-check --editable "$root${1:+[$1]}" >&2
        cp "$root/pyproject.toml" "$stamp"
    fi
    PATH=$venv/bin:$PATH
    # Or each process that a test starts would compile all of vmplan anew.
    unset PYTHONDONTWRITEBYTECODE
}

# Install the Debian packages that are missing among those named. Those present stay as they are.
install_debian() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300
        -o Acquire::Retries=3)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    if ! command -v apt-get >/dev/null || ! command -v "${apt[0]}" >/dev/null; then
        echo "Install these Debian packages, or their like, and run this again: $*" >&2
        return 1
    fi
    echo "Installing $* ..." >&2
    # One source that fails need not be the one that has them. If it is, the next line says so.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install --yes --no-install-recommends --no-upgrade --no-remove "$@" >&2
}
