#!/usr/bin/env bash
# Tests the reader, the proxy, the middleware and the audit against the real front end of vLLM or
# SGLang. Requires uv, and no GPU. Each server installs about 9 GB, so .ci/run omits this script.
#
#     scripts/test_front_end.sh vllm
#     scripts/test_front_end.sh sglang
source "$(dirname "$0")/../.ci/lib/environment.sh"

server=${1:?missing server argument; expected vllm or sglang}
case $server in
    # vLLM also imports this package, as middleware.
    vllm) python_version=$minimum_python_version requirements=(vllm==0.36.0 .) ;;
    # SGLang has no build for Python 3.14. It does not import this package.
    sglang) python_version=3.13 requirements=(sglang==1.0.1) ;;
    *) echo "unknown server $server; expected vllm or sglang" >&2 && exit 1 ;;
esac

# SGLang's GPU kernels, model extras and a grammar engine that needs Rust to build. No front end
# imports them, and not every index has them.
printf '%s\n' sglang-kernel sgl-deep-ep sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla \
    outlines >"$temp_directory/excluded-packages"
# The server pins its own version of transformers, so it needs a separate environment.
create_environment "$temp_directory/server" "$python_version" \
    --excludes "$temp_directory/excluded-packages" "${requirements[@]}"
create_environment "$temp_directory/tests" "$minimum_python_version" -e '.[all]' --group test

FRONT_END_PYTHON="$temp_directory/server/bin/python" "$temp_directory/tests/bin/pytest" \
    -q -n0 -m heavy -k "$server" tests/front_ends
