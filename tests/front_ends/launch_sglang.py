"""SGLang's HTTP server, tokenizer and templates, with idle processes where the model would run."""

import signal
import sys
from multiprocessing.connection import Connection

LIMITS = dict.fromkeys(("max_total_num_tokens", "max_req_input_len", "max_req_len"), 4096)


def run_idle_process(*arguments):
    for pipe in arguments:
        if isinstance(pipe, Connection):
            pipe.send({"status": "ready", "startup_time": {}, **LIMITS})
    signal.pause()


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import prepare_server_args

    launch_server(
        prepare_server_args(sys.argv[1:]),
        run_scheduler_process_func=run_idle_process,
        run_detokenizer_process_func=run_idle_process,
    )
