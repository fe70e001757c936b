"""Measures partrain and its peers in interleaved rounds, so that drift in the machine's speed affects all equally."""

import contextlib
import json
import math
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from huggingface_hub.constants import HF_HUB_CACHE

from tests.benchmarks.processes import FrameworkServer, run_process
from tests.benchmarks.workloads import write_samples

PEER_MODULES = {
    "torch-contiguous": "torch_steps",
    "torch-channels-last": "torch_steps",
    "torch-compile": "torch_steps",
    "torch-bf16": "torch_steps",
    "torch-bf16-compile": "torch_steps",
    "torch-ddp-contiguous": "torch_steps",
    "torch-ddp-channels-last": "torch_steps",
    "keras-graph": "keras_steps",
    "keras-xla": "keras_steps",
    "jax": "jax_steps",
    "onnxruntime": "onnx_steps",
    "openvino": "openvino_steps",
    "openvino-bf16": "openvino_steps",
}
"""The module in `peers` that implements each peer. Compiled and bfloat16 PyTorch use the channels-last layout."""

PEER_MALLOC_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}
"""Stops glibc from returning freed memory after each step, which would cost the timed peers page faults."""

API_SCRIPT = """
import json, sys, numpy, partrain
options = json.loads(sys.argv[1])
run = partrain.train(tuple(numpy.load(options.pop("data")).values()), **options)
print(json.dumps(run.results))
"""


def format_flags(options):
    """Return `options` as arguments of partrain's command line. The value True gives a bare flag."""
    return [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()]


@dataclass(frozen=True)
class BenchmarkRunner:
    """Holds the command line's options, and creates measurements: functions that each return one result per call."""

    peer_python: str
    temporary_directory: Path
    workload_names: list[str]
    model_names: list[str]
    peer_names: list[str]
    skips_compiled_peers: bool
    round_count: int
    peer_seconds: float
    run_seconds: float
    seed: int
    network_count: int
    mnist_directory: Path | None
    photo_directory: Path | None
    mpiexec: str
    environment: dict[str, str] = field(default_factory=dict)

    def extend_environment(self, environment):
        """Return a copy of this runner whose subprocesses also get the variables in `environment`."""
        return replace(self, environment=self.environment | environment)

    def select_workloads(self, workloads):
        """Return those of `workloads` that --rows names in full or by prefix; all of them without --rows."""
        selected = set(self.workload_names)
        return [each for each in workloads if not selected or {each.name, each.name.split("-")[0]} & selected]

    def select_peers(self, *names):
        """Return those of `names` that --only names in full or by framework; all of them without --only."""
        names = [name for name in names if not (self.skips_compiled_peers and "compile" in name)]
        selected = set(self.peer_names)
        return [name for name in names if not selected or {name, name.split("-")[0]} & selected]

    def create_directory(self):
        """Create an empty directory that is deleted when the benchmark exits."""
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))

    def create_cache_environment(self):
        """Return variables that give partrain an empty kernel cache. Downloaded models stay cached."""
        return {"XDG_CACHE_HOME": str(self.create_directory()), "HF_HUB_CACHE": HF_HUB_CACHE}

    @contextlib.contextmanager
    def start_server(self, name, job):
        """Prepare `job` in a new process, as the peer or partrain variant `name`, and yield its measurement.

        The process gets no PEER_MALLOC_ENVIRONMENT.
        """
        is_peer = name in PEER_MODULES
        python, module = (self.peer_python, PEER_MODULES[name]) if is_peer else (sys.executable, "partrain_steps")
        with contextlib.closing(FrameworkServer(python, module, self.environment)) as server:
            measure = self.tune_peer(server, name, server.call("prepare", [name], job)[name])
            yield measure or sys.exit(1)

    @contextlib.contextmanager
    def start_peers(self, peers, rank_count=1):
        """Start `rank_count` processes per framework in `peers`. Yield a function from a job to measurements by peer.

        The frameworks prepare a job concurrently, while nothing is being timed.
        """
        with contextlib.ExitStack() as stack:
            peers_by_server = {}
            environment = self.environment | PEER_MALLOC_ENVIRONMENT
            for module in dict.fromkeys(PEER_MODULES[name] for name in peers):
                server = FrameworkServer(self.peer_python, module, environment, rank_count)
                stack.enter_context(contextlib.closing(server))
                peers_by_server[server] = [name for name in peers if PEER_MODULES[name] == module]

            def prepare_peers(job):
                for server, names in peers_by_server.items():
                    server.send_request("prepare", names, job)
                replies = {server: server.receive_reply() for server in peers_by_server}
                return {
                    name: measure
                    for server, reply in replies.items()
                    for name, result in reply.items()
                    if (measure := self.tune_peer(server, name, result))
                }

            yield prepare_peers

    def tune_peer(self, server, name, prepare_result):
        """Return a measurement, in samples per second, of the fastest configuration of the peer `name` on `server`.

        `prepare_result` is the number of configurations, or a traceback. A traceback is printed, and gives None.
        """
        if isinstance(prepare_result, str):
            print(f"{name} failed:\n{prepare_result}", file=sys.stderr)
            return None
        trials = []
        for config_index in range(prepare_result):
            call_count = 1
            while (reply := server.call("time", name, config_index, call_count))[1] < self.peer_seconds / 8:
                call_count *= 3
            sample_count, seconds = reply
            trials.append((sample_count / seconds, config_index, math.ceil(call_count * self.peer_seconds / seconds)))
        _, config_index, call_count = max(trials)

        def measure_throughput():
            sample_count, seconds = server.call("time", name, config_index, call_count)
            return sample_count / seconds

        return measure_throughput

    def run_training(self, options, *, api=False, monitor=True, launcher=()):
        """Train with `options` in a new process, and return its results with its wall time as "process_seconds".

        `api` uses the Python API instead of the command line, `monitor` attaches stderr to a pseudo-terminal, and
        `launcher` is a command prefix such as mpiexec.
        """
        with tempfile.TemporaryDirectory(dir=self.temporary_directory) as directory:
            options = {"run": f"{directory}/run"} | options
            flags = format_flags(options)
            arguments = (
                ["-c", API_SCRIPT, json.dumps(options, default=str)] if api else ["-m", "partrain", "--json", *flags]
            )
            command = [*launcher, sys.executable, *arguments]
            output, seconds = run_process(command, self.environment, in_terminal=monitor)
        return json.loads(output) | {"process_seconds": seconds}

    def calibrate_options(self, workload, seconds=None):
        """Return options that train `workload` for about `seconds` (default: --run-seconds).

        The calibration run also fills the kernel cache.
        """
        seconds = seconds or self.run_seconds
        sample_count = min(60_000, 48e6 / workload.shape.size, seconds * 5e10 / workload.flops_per_sample)
        sample_count = workload.batch_size * math.ceil(
            max(sample_count, 2 * workload.class_count) / workload.batch_size
        )
        data_path = write_samples(workload, self.create_directory() / "samples.npz", sample_count)
        options = workload.options | {"data": data_path, "test": 0, "maps_axis": "first", "epochs": 1}
        throughput = self.run_training(options, monitor=False)["records_per_second"]
        return options | {"epochs": math.ceil(seconds * throughput / sample_count)}

    def create_measurement(self, options, **run_arguments):
        """Return a measurement, in samples per second, of `run_training(options, **run_arguments)`."""
        return lambda: self.run_training(options, **run_arguments)["records_per_second"]

    def run_rounds(self, measurements, peer_measurements=None):
        """Call all `measurements` and `peer_measurements` once per round, and return their results by name.

        A peer below half the throughput of the fastest float32 peer skips the remaining rounds.
        """
        peers = dict(peer_measurements or {})
        results = {name: [] for name in measurements | peers}
        for _ in range(self.round_count):
            for name, measure in (measurements | peers).items():
                results[name].append(measure())
            max_throughput = max((median(results[name]) for name in peers if "bf16" not in name), default=0)
            peers = {name: measure for name, measure in peers.items() if max(results[name]) > max_throughput / 2}
        return results
