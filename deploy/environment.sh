# shellcheck shell=bash
# Sourced by the scripts that work from a fresh clone. Keep to bash 3.2, which is what macOS has.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# prepare PART: put PART (router, worker, all or dev) into .venv, unless it is there and its requirements are unchanged.
prepare() {
  local stamp=$venv/installed-$1 wanted python
  # The install is editable, so it names the checkout's path.
  wanted="$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum) $root"
  has_stamp "$stamp" "$wanted" && return
  python=$(find_python)
  {
    # Members that start together from one clone take turns. The lock lasts while descriptor 9 is open.
    "$python" -c 'import fcntl; fcntl.flock(9, fcntl.LOCK_EX)'
    has_stamp "$stamp" "$wanted" && return
    [ -x "$venv/bin/python" ] || "$python" -m venv --clear "$venv"
    echo "Installing Baton ($1) into $venv. This happens once, and can take a few minutes."
    install_part "$1"
    echo "$wanted" >"$stamp"
  } 9<"$root/constraints.txt" >&2
}

has_stamp() {
  [ -x "$venv/bin/python" ] && [ "$(cat "$1" 2>/dev/null)" = "$2" ]
}

install_part() {
  case $1 in
    router) pip_install --editable . ;;
    dev)
      pip_install --editable '.[dev]'
      # Tests read the chat templates in trl's wheel and run none of its code.
      pip_install --no-deps trl
      ;;
    *) pip_install --editable ".[$1]" ;;
  esac
}

pip_install() {
  (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c constraints.txt "$@")
}

find_python() {
  local name
  for name in python3 python3.13 python3.12 python3.11 python3.14 python; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "baton: error: Baton needs Python 3.11 or newer, and PATH has none. Install one and try again." >&2
  return 1
}
