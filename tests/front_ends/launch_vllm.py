"""vLLM's command line, for `launch render` on a machine with no GPU.

The wheel is built for CUDA. Its CPU platform would look for kernels that the render server, which
runs no model, does not need.
"""

from vllm.platforms.cpu import CpuPlatform

if __name__ == "__main__":
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)

    from vllm.entrypoints.cli.main import main

    main()
