# Sourced by each script that creates a virtual environment. Changes to the repository root, and
# creates $temp_directory, which is removed on exit.
# shellcheck shell=bash disable=SC2034
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT

# Ray, atheris and vLLM have no build for the latest version.
minimum_python_version=$(<.python-version)
latest_python_version=3.15

# install_conda_packages PREFIX PACKAGE...
install_conda_packages() {
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

# find_python VERSION
# Prints the interpreter's path, resolved through any pyenv shim or virtual environment, so that it
# is valid in every working directory.
find_python() {
    local version=$1 script='import os, sys; print(os.path.realpath(sys.executable))'
    # A pyenv shim runs only the selected version, and other interpreters ignore PYENV_VERSION.
    "python$version" -c "$script" 2>/dev/null && return
    PYENV_VERSION=$version "python$version" -c "$script" && return
    echo "python$version is not on PATH; install Python $version" >&2
    return 1
}

# create_environment DIRECTORY PYTHON_VERSION UV_PIP_INSTALL_ARGUMENT...
create_environment() {
    local directory=$1 python
    python=$(find_python "$2")
    shift 2
    uv venv --quiet --no-project --python "$python" "$directory"
    uv pip install --quiet --python "$directory" "$@"
}
