# shellcheck shell=bash
# Installs what tests and linters need beyond Rust and Python. Sourced from the repository's root.

export RELAY_TEST_TOOLS="${CARGO_TARGET_DIR:-$PWD/target}/tools"

# debian PROGRAM PACKAGE...: installs the packages unless the program is there.
debian() {
    local program=$1 root=()
    shift
    command -v "$program" >/dev/null && return
    if ! command -v apt-get >/dev/null; then
        echo "install $program first (on Debian: $*)" >&2
        return 1
    fi
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# python_tools NAME REQUIREMENT...: makes the virtual environment $RELAY_TEST_TOOLS/NAME.
python_tools() {
    local folder="$RELAY_TEST_TOOLS/$1"
    shift
    [ "$(cat "$folder/requirements" 2>/dev/null)" = "$folder $*" ] && return
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install -q "$@"
    echo "$folder $*" >"$folder/requirements"
}

node_tools() {
    debian npm nodejs npm
    [ node_modules/.package-lock.json -nt package-lock.json ] || npm ci --silent
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}
