# shellcheck shell=bash disable=SC2034,SC2154 # variables are shared with tests/engines
# Daemons that end with the engines.

# start_daemon NAME ARG...: `restart-daemon NAME`, on the command's PATH, kills it and has it run again.
start_daemon() {
    local directory=$state/daemons/${1##*/}
    mkdir -p "$directory"
    # shellcheck disable=SC2016 # the inner shell expands these
    (cd / && in_cgroup setsid sh -c 'while "$@" & echo $! >"$0/pid"; wait $!; rm "$0/again" 2>/dev/null; do :; done' \
        "$directory" "$@") </dev/null &>"$state/${1##*/}.log" &
    daemon_pid=$!
    disown
    cat >/run/engines/bin/restart-daemon <<END
#!/bin/sh -e
cd "$state/daemons/\$1"
old=\$(cat pid)
touch again
kill -KILL "\$old"
while [ "\$(cat pid)" = "\$old" ]; do sleep 0.1; done
END
    chmod +x /run/engines/bin/restart-daemon
}

# await_daemon NAME CMD...: waits until CMD succeeds, for as long as the last daemon lives.
await_daemon() {
    local deadline=$((SECONDS + 600))
    until "${@:2}" &>/dev/null; do
        if ((SECONDS > deadline)) || ! kill -0 "$daemon_pid" 2>/dev/null; then
            tail -n 20 "$state/$1.log" >&2
            die "$1 did not start; its last messages are above"
        fi
        sleep 0.2
    done
}
