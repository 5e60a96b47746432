# Sourced by the test scripts: messages, steps, and the programs they need.

say() { printf '== %3ds %s\n' "$SECONDS" "$*" >&2; }

die() {
	echo "${0##*/}: $*" >&2
	exit 1
}

failed=()

# step NAME COMMAND...: a failure is noted, and later steps still run.
step() {
	say "$1"
	"${@:2}" || failed+=("$1")
}

conclude() {
	if ((${#failed[@]})); then
		printf 'FAILED: %s\n' "${failed[@]}" >&2
		exit 1
	fi
	say passed
}

can_install() { ((EUID == 0)) && grep -qx 'ID=debian' /etc/os-release 2>/dev/null; }

# require COMMAND...: installs the missing ones as root on Debian, or else names them.
require() {
	local command packages=()
	for command; do
		command -v "$command" >/dev/null && continue
		case $command in
		docker | dockerd) packages+=(docker.io) ;;
		jlink) packages+=(default-jdk-headless) ;;
		mvn) packages+=(maven) ;;
		micromamba) die "install micromamba and put it on PATH: RabbitMQ 4 comes from conda-forge" ;;
		*) packages+=("$command") ;;
		esac
	done
	((${#packages[@]})) || return 0
	can_install || die "install ${packages[*]}"
	say "installing ${packages[*]}"
	local log
	log=$({
		# A source that we do not need may be unreachable; install tells if it matters.
		apt-get update -qq || true
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${packages[@]}"
	} 2>&1) || die "could not install ${packages[*]}: $log"
}
