"""Keeps one framework loaded and times it on request. Each request and each reply is one line of JSON.

The module named on the command line defines `prepare_configurations(variant, job)`, which returns a list of
(function, samples per call). A function either blocks until its work is done, or returns a JAX array to wait for.
"""

import importlib
import json
import os
import sys
import time
import traceback


def time_calls(function, call_count):
    """Return the seconds that `call_count` calls of `function` take, including asynchronous work."""
    start_time = time.perf_counter()
    for _ in range(call_count):
        pending = function()
    if hasattr(pending, "block_until_ready"):
        pending.block_until_ready()
    return time.perf_counter() - start_time


def main():
    """Answer "prepare" and "time" requests until stdin closes."""
    # Frameworks print to stdout, so it is redirected to stderr and replies use a duplicate of it.
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    framework = importlib.import_module(sys.argv[1])
    configurations = {}
    for line in sys.stdin:
        match json.loads(line):
            case ["prepare", variants, job]:
                configurations, reply = {}, {}
                for variant in variants:
                    try:
                        configurations[variant] = framework.prepare_configurations(variant, job)
                        for function, _ in configurations[variant]:
                            time_calls(function, 2)
                        reply[variant] = len(configurations[variant])
                    except Exception:
                        reply[variant] = traceback.format_exc()
            case ["time", variant, config_index, call_count]:
                function, samples_per_call = configurations[variant][config_index]
                reply = [call_count * samples_per_call, time_calls(function, call_count)]
        print(json.dumps(reply), file=reply_stream, flush=True)


if __name__ == "__main__":
    main()
