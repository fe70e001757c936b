"""PyTorch's training and prediction steps, on a batch that is already in memory."""

import os

import torch

from tests.benchmarks.peers import torch_network

torch.set_flush_denormal(True)
CORE_COUNT = os.process_cpu_count()


def bind_thread_count(thread_count, function):
    """Return a function that calls `function` with PyTorch set to `thread_count` threads."""

    def call_function():
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        function()

    return call_function


def load_timm_model(job):
    """Return the pretrained model of `job`, with a new head."""
    # Importing timm would add to PyTorch's memory on the other workloads.
    import timm

    return timm.create_model(f"local-dir:{job['timm_directory']}", pretrained=True, num_classes=job["classes"])


def create_training_step(variant, job, batch_size):
    """Return a function that trains `job` on one batch of `batch_size`, as the peer name `variant` specifies."""
    layout = torch.contiguous_format if "contiguous" in variant else torch.channels_last
    model = load_timm_model(job) if "timm_directory" in job else torch_network.build_model(job)
    model = model.train().to(memory_format=layout)
    images = torch.randn(batch_size, *job["input"]).to(memory_format=layout)
    labels = torch.randint(job["classes"], (batch_size,))
    criterion, optimizer = torch_network.create_criterion(job), torch_network.create_optimizer(job, model)
    if "ddp" in variant:
        model = torch.nn.parallel.DistributedDataParallel(
            model, broadcast_buffers=False, gradient_as_bucket_view=True, static_graph=True
        )

    def compute_loss(images, labels):
        return criterion(model(images).flatten(1), labels)

    if "compile" in variant:
        compute_loss = torch.compile(compute_loss, dynamic=False, fullgraph=True)
    if "bf16" in variant:
        compute_loss = torch.autocast("cpu", torch.bfloat16)(compute_loss)

    def run_step():
        optimizer.zero_grad()
        compute_loss(images, labels).backward()
        optimizer.step()

    return run_step


def create_prediction_step(variant, job, batch_size):
    """Return a function that runs `job` forward on one batch of `batch_size`, as the peer name `variant` specifies."""
    layout = torch.contiguous_format if "contiguous" in variant else torch.channels_last
    model = torch_network.build_model(job).eval().to(memory_format=layout)
    images = torch.randn(batch_size, *job["input"]).to(memory_format=layout)

    def compute_probabilities(images):
        return model(images).flatten(1).softmax(1)

    if "compile" in variant:
        compute_probabilities = torch.compile(compute_probabilities, dynamic=False, options={"freezing": True})
    return torch.no_grad()(lambda: compute_probabilities(images))


def prepare_configurations(variant, job):
    """Return (step function, samples per call) for each batch size or thread count of `variant` to try on `job`."""
    # Dynamo limits recompilations per function, and every job recompiles the same functions.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    if "batch_sizes" in job:
        batch_sizes = job["batch_sizes"][1:2] if "compile" in variant else job["batch_sizes"]
        return [(create_prediction_step(variant, job, batch_size), batch_size) for batch_size in batch_sizes]
    if "ddp" in variant:
        if not torch.distributed.is_initialized():
            rank = int(os.environ["RANK"])
            torch.distributed.init_process_group("gloo", f"file://{job['rendezvous_path']}", rank=rank, world_size=2)
        return [
            (
                bind_thread_count(max(1, CORE_COUNT // 2), create_training_step(variant, job, job["batch_size"] // 2)),
                job["batch_size"],
            )
        ]
    run_step = create_training_step(variant, job, job["batch_size"])
    # A small step can be faster on one thread. Compiled code has a fixed thread count.
    thread_counts = {CORE_COUNT, 1} if job["is_small"] and "compile" not in variant else {CORE_COUNT}
    return [(bind_thread_count(thread_count, run_step), job["batch_size"]) for thread_count in thread_counts]
