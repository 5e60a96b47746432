# Sourced by itest/run: a private Docker engine for machines that have none.
# It has its own socket and data, leaves the firewall alone and publishes
# ports on loopback only.

engine_data=/var/lib/evenkeel-itest
engine_run=/run/evenkeel-itest
engine_host=unix://$engine_run/docker.sock
engine_pid= # set only when this shell started the engine

engine_answers() { timeout 30 docker --host "$engine_host" version >/dev/null 2>&1; }

engine_start() {
	# An engine that was killed leaves pid files, sockets and mounts behind, and
	# the pids may belong to other processes by now.
	local old mount
	old=$(cat "$engine_run/pid" 2>/dev/null) || true
	if [[ $old ]] && grep -qsF -- "$engine_run/pid" "/proc/$old/cmdline"; then
		die "the engine with pid $old does not answer; see $engine_data/log"
	fi
	findmnt --list --noheadings --output TARGET | { grep -E "^($engine_run|$engine_data)/" || true; } | sort -r |
		while read -r mount; do umount --lazy "$mount"; done
	rm -rf "$engine_run"
	mkdir -p "$engine_run" "$engine_data"

	say "starting a private Docker engine"
	setsid dockerd --host "$engine_host" --data-root "$engine_data/docker" \
		--exec-root "$engine_run/exec" --pidfile "$engine_run/pid" \
		--iptables=false --ip-forward=false --ip-masq=false --ip 127.0.0.1 \
		</dev/null >"$engine_data/log" 2>&1 &
	engine_pid=$!

	local deadline=$((SECONDS + 120))
	until engine_answers; do
		if ! kill -0 "$engine_pid" 2>/dev/null || ((SECONDS > deadline)); then
			tail -n 20 "$engine_data/log" >&2
			die "the Docker engine did not start"
		fi
		sleep 0.3
	done
	engine_remove_containers
}

engine_remove_containers() {
	docker --host "$engine_host" ps --all --quiet |
		xargs --no-run-if-empty docker --host "$engine_host" rm --force --volumes >/dev/null
}

# engine_stop does nothing unless this shell started the engine.
engine_stop() {
	[[ $engine_pid ]] || return 0
	engine_remove_containers || true
	kill "$engine_pid" 2>/dev/null || true
	wait "$engine_pid" || true
}
