# Sourced by the other scripts: `setup PIP_ARGUMENT...` makes .venv, installs into it once, and
# puts it first on PATH.

REPOSITORY=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

setup() {
    local venv=$REPOSITORY/.venv stamp
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH=$venv/bin:$PATH
    stamp=$venv/installed-$(cd "$REPOSITORY" && cat requirements.txt pyproject.toml - <<<"$*" | cksum | cut -d' ' -f1)
    if [ ! -e "$stamp" ]; then
        echo "Installing into $venv. The first time, this downloads several GB." >&2
        (cd "$REPOSITORY" && python -m pip install --quiet "$@")
        touch "$stamp"
    fi
}
