name: special-token-guard
description: Annotate chat-template control tokens in a repository, and fail if there are any.
branding:
  icon: shield
  color: gray-dark

inputs:
  paths:
    description: Files and directories to scan, one per line.
    default: .
  args:
    description: Additional flags for `stg scan`, separated by spaces, such as `--fail-on high`.
    default: ""
  base:
    description: >-
      The commit to read the settings and the baseline from. Defaults to the base of the pull
      request or merge group, and on other events to the checked-out commit.
    default: ""
  sarif:
    description: Set to true to write a SARIF report too.
    default: "false"
  working-directory:
    description: The working directory of `stg scan`.
    default: .

outputs:
  sarif-file:
    description: The path of the SARIF report, if `sarif` is true.
    value: ${{ steps.scan.outputs.sarif-file }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: "3.15"
        update-environment: false

    # Here and below, -P stops Python from importing modules from the scanned tree.
    - id: install
      name: Install special-token-guard
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        package_directory=$(mktemp -d "$RUNNER_TEMP/stg.XXXXXX")
        "$PYTHON" -P -m pip install --quiet --target "$package_directory" \
          "${GITHUB_ACTION_PATH}[data,documents,hub]"
        echo "package-directory=$package_directory" >> "$GITHUB_OUTPUT"

    - id: scan
      name: Scan for control tokens
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        PYTHONPATH: ${{ steps.install.outputs.package-directory }}
        BASE: ${{ inputs.base || github.event.pull_request.base.sha || github.event.merge_group.base_sha || 'HEAD' }}
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
        SARIF: ${{ inputs.sarif }}
      run: |
        # A pull request can turn the working directory into a bare repository with its own remote.
        run_git() { git -c safe.bareRepository=explicit "$@"; }

        # By default, a checkout contains only one commit.
        if ! run_git cat-file -e "$BASE^{commit}" 2> /dev/null; then
          run_git fetch --quiet --no-tags --no-recurse-submodules --depth=1 origin -- "$BASE"
          BASE=FETCH_HEAD
        fi
        # stg never fetches. In a partial clone, this diff fetches the base version of changed files.
        if [ "$(run_git config --type=bool remote.origin.promisor)" = true ]; then
          run_git diff --shortstat --end-of-options "$BASE" HEAD -- > /dev/null
        fi

        set -f
        # shellcheck disable=SC2206  # split at spaces and line breaks; set -f stops globbing
        arguments=(--base "$BASE" --skip-binaries $ARGS --)
        while IFS= read -r path; do
          if [ -n "$path" ]; then arguments+=("$path"); fi
        done <<< "${PATHS:-.}"
        run_scan() { "$PYTHON" -P -m special_token_guard scan "$@" "${arguments[@]}"; }

        if [ "$SARIF" = true ]; then
          report_path="$PYTHONPATH/stg.sarif"
          run_scan --format sarif --quiet > "$report_path" || true  # the next scan sets the exit code
          if [ -s "$report_path" ]; then echo "sarif-file=$report_path" >> "$GITHUB_OUTPUT"; fi
        fi
        run_scan --format github
