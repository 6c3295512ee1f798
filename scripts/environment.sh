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
}
