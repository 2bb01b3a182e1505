# shellcheck shell=bash
# Sourced by the other scripts: changes to the repository's root, and defines functions that install dependencies.
# Dependencies other than Debian packages are installed under target/.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

VENV=$PWD/target/venv
# On Debian, mariadbd is not on a non-root user's PATH.
PATH=$PATH:/usr/sbin

die() {
    echo "error: $*" >&2
    exit 1
}

# ensure_package PACKAGE CHECK...: installs the Debian package unless the command CHECK succeeds.
ensure_package() {
    local package=$1
    shift
    "$@" &>/dev/null && return
    command -v apt-get >/dev/null || die "install the equivalent of the Debian package $package, then run this again"
    local as_root=(env DEBIAN_FRONTEND=noninteractive)
    if ((EUID != 0)); then
        command -v sudo >/dev/null || die "run 'apt-get install $package' as root, then run this again"
        as_root=(sudo "${as_root[@]}")
    fi
    echo "Installing $package" >&2
    if [[ -z ${apt_updated:-} ]]; then
        "${as_root[@]}" apt-get update -qq >&2
        apt_updated=yes
    fi
    "${as_root[@]}" apt-get install -qq --no-install-recommends "$package" >&2
}

ensure_rust() {
    command -v cargo >/dev/null || die "install Rust with rustup, then run this again"
    ensure_package build-essential command -v cc
}

ensure_mariadb() {
    ensure_package mariadb-server hash mariadbd mariadb-install-db mariadb
}

# install_python_packages ARGUMENT...: runs `pip install` in the virtual environment, which it creates if necessary.
install_python_packages() {
    if [[ ! -x $VENV/bin/pip ]]; then
        ensure_package python3-venv python3 -c 'import ensurepip'
        python3 -m venv --clear "$VENV"
    fi
    "$VENV/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
}

# install_conda_packages PREFIX PACKAGE...: installs packages of conda-forge in a directory of their own.
install_conda_packages() {
    local prefix=$1
    shift
    # Written last, so that an interrupted install is repeated.
    local completion_marker=$prefix/.installed
    [[ -e $completion_marker ]] && return
    echo "Installing $* in $prefix" >&2
    rm -rf "$prefix"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
    else
        install_python_packages py-rattler==0.30.2
        "$VENV/bin/python" scripts/conda_install.py "$prefix" "$@"
    fi >&2 && touch "$completion_marker"
}

# Debian has no MySQL, so it comes from conda-forge. Exports its prefix as ROWFERRY_MYSQL84.
ensure_mysql84() {
    if [[ -n ${ROWFERRY_MYSQL84:-} ]]; then
        [[ -x $ROWFERRY_MYSQL84/bin/mysqld ]] || die "ROWFERRY_MYSQL84 is $ROWFERRY_MYSQL84, which has no bin/mysqld"
        return
    fi
    export ROWFERRY_MYSQL84=$PWD/target/mysql84
    install_conda_packages "$ROWFERRY_MYSQL84" mysql-server=8.4 mysql-client=8.4 ||
        die "install MySQL 8.4, set ROWFERRY_MYSQL84 to the directory that contains its bin/, then run this again"
}

# Installs dynalite, a DynamoDB emulator, in target/dynalite, with a symlink to the node binary that runs it.
ensure_dynalite() {
    local directory=$PWD/target/dynalite
    [[ -x $directory/node ]] && return
    # Debian's node may be too old for it.
    if ! { command -v npm && node -e 'process.exit(parseInt(process.versions.node) < 26 ? 1 : 0)'; } &>/dev/null; then
        install_conda_packages "$PWD/target/node" nodejs=26 ||
            die "install Node.js 26 or later with npm, then run this again"
        PATH=$PWD/target/node/bin:$PATH
    fi
    mkdir -p "$directory"
    npm install --prefix "$directory" --loglevel error --no-audit --no-fund --ignore-scripts dynalite@4.0.0 >&2
    ln -sf "$(node -p process.execPath)" "$directory/node"
}

# Builds rowferry and the demo API, and puts them first on the PATH.
build_release() {
    cargo build --release --locked --workspace --bins
    PATH=$(cd "${CARGO_TARGET_DIR:-target}/release" && pwd):$PATH
}
