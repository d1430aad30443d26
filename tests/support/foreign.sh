# Shared by the scripts that run tests on another platform's Python.

tools=${QCANDLE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/qcandle-tools}

# install_for FOLDER PYTHON_VERSION ARGUMENT...: replaces FOLDER. The arguments name platforms and requirements for pip.
install_for() {
    rm -rf "$1"
    python3 -m pip install -q --no-warn-conflicts --no-compile --only-binary=:all: --target "$1" --python-version "${@:2}"
}
