# Sourced by the other scripts. Moves to the root of the checkout.
# shellcheck shell=bash
set -euo pipefail
cd -P "$(dirname "${BASH_SOURCE[0]}")/.."

# One job a core, as far as memory allows 1.5 GiB each. JOBS overrides it.
job_count() {
  local bytes limit jobs
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  # In a container, /proc/meminfo describes the host.
  limit=$(cat /sys/fs/cgroup/memory.max 2>/dev/null || true)
  if [[ $limit =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  jobs=$((bytes / (1536 << 20)))
  if ((jobs > $(nproc))); then jobs=$(nproc); fi
  echo "${JOBS:-$((jobs > 0 ? jobs : 1))}"
}

cache=${XDG_CACHE_HOME:-$HOME/.cache}/memplan

# venv REQUIREMENTS...: prints the folder of a virtual environment that has them,
# which is made once for each set of files, outside the checkout.
venv() {
  local folder
  folder=$cache/venv-$({ cat "$@" && python3 -V; } | sha256sum | cut -c1-16)
  if [[ ! -f $folder/complete ]]; then
    scripts/install-packages python3-venv >&2 &&
      python3 -m venv --clear "$folder" &&
      "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile \
        "${@/#/--requirement=}" >&2 &&
      touch "$folder/complete" || return
  fi
  echo "$folder"
}
