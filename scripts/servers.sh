# shellcheck shell=bash
# Sourced after setup.sh: a temporary MariaDB and the demo API, on loopback and in the directory $work_directory.

print_step() { printf '\n== %s\n' "$*"; }

# run_expecting_status STATUS COMMAND...: prints the command, runs it, and checks that its exit status is STATUS.
run_expecting_status() {
    local expected=$1 status=0
    shift
    echo "\$ $*"
    "$@" || status=$?
    ((status == expected)) || die "expected exit status $expected, got $status"
}

run_sql() { mariadb --no-defaults --socket="$work_directory/socket" --user=demo --password=demo "$@"; }

get_api_counter() { curl --silent --fail --noproxy '*' "$API_URL/stats" | sed -E "s/.*\"$1\":([0-9]+).*/\1/"; }

has_stored_at_least() { (($(get_api_counter stored) >= $1)); }

# wait_until PID CHECK...: waits until CHECK succeeds. Fails if the process exits first.
wait_until() {
    local pid=$1
    shift
    until "$@" &>/dev/null; do
        kill -0 "$pid" 2>/dev/null || return 1
        sleep 0.02
    done
}

clean_up() {
    local pid
    for pid in $(jobs -p); do
        kill -KILL "$pid" || true
        wait "$pid" || true
    done 2>/dev/null
    rm -rf "$work_directory"
}

start_database() {
    local options=(--no-defaults --datadir="$work_directory/data" --user="$(id -un)") port
    mariadb-install-db "${options[@]}" --skip-test-db &>database.log || die "$(tail database.log)"
    cat >init.sql <<SQL
CREATE DATABASE IF NOT EXISTS app;
GRANT ALL ON app.* TO demo@localhost IDENTIFIED BY 'demo', demo@'127.0.0.1' IDENTIFIED BY 'demo';
SQL
    # mariadbd cannot select a free port, and exits if its port is in use.
    for port in {23306..23315}; do
        mariadbd "${options[@]}" --bind-address=127.0.0.1 --port="$port" --socket="$work_directory/socket" \
            --skip-name-resolve --init-file="$work_directory/init.sql" --innodb-buffer-pool-size=512M &>database.log &
        if wait_until $! run_sql -e 'SELECT 1'; then
            export DATABASE_URL=mysql://demo:demo@127.0.0.1:$port/app
            return
        fi
    done
    die "$(tail database.log)"
}

start_api() {
    demo-api --remember --reject-bad --latency-ms 20 --max-concurrent 8 >api.url &
    wait_until $! test -s api.url || die "the demo API did not start"
    API_URL=$(<api.url)
    export API_URL API_TOKEN=demo-token
}

# Changes to a new $work_directory with the example job. On exit, stops the servers and deletes the directory.
enter_work_directory() {
    work_directory=$(mktemp -d)
    trap clean_up EXIT
    cp examples/register.toml examples/users.sql "$work_directory"
    cd "$work_directory" || die "cannot enter $work_directory"
    export GUID_NAMESPACE=7c0b8a52-3f0e-4d55-9a41-6e2f1d9b8c37
}
