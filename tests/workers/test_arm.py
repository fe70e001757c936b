"""Code for Arm's NEON gives this machine's bits. The real driver runs under qemu, on the engine's own memory."""

import shutil
import subprocess
from unittest import mock

import pytest

from partrain.ops.optimizers import Adam, NAdam
from partrain_workers.protocol import ProcessField
from partrain_workers.target import Target
from tests.kernels.cases import REGRESSION, Case
from tests.kernels.checks import start_engine
from tests.kernels.test_same_bits import compute_outcome

GCC, QEMU = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
pytestmark = pytest.mark.skipif(not (GCC and QEMU), reason="needs qemu-user and gcc-aarch64-linux-gnu")

CASES = {
    "winograd": Case(
        "conv(24,3,pad=1) batchnorm relu residual(conv(24,3,pad=1)) maxpool(2) dropout(0.3) dense(4)",
        (2, 8, 8), batch_size=35, sample_count=75, optimizer=Adam(weight_decay=0.1), schedule="one-cycle",
        augment="shift(2) flip cutout(3)",
    ),
    "activations": Case(
        "conv(3,3,stride=2,update=normalized) sigmoid tanh leaky_relu elu avgpool(2) "
        "dense(5) gelu swish softplus softsign hard_tanh hard_sigmoid",
        (1, 9, 9), batch_size=7, sample_count=17, optimizer=NAdam(), loss=REGRESSION,
    ),
    "channel lanes": Case(
        "conv(32,3,pad=1) batchnorm hard_swish conv(32,3,pad=1) conv(32,5,stride=2,pad=2,groups=all) layernorm "
        "conv(40,1) gelu(approximate=none) avgpool(all) dense(4)",
        (3, 24, 24), batch_size=3, sample_count=7, augment="crop(0.7) rotate(9) color(0.2)", prefers_channel_lanes=True,
    ),
}  # fmt: skip

# What protocol.DriverFunction does, for a system that has no Python.
LAUNCHER = """
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#define MAP(file, size, offset) (char *)mmap(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) + offset
void {declarations};
int main() {{
    void *own[] = {{0, (void *){field_count}, (void *)CLOCK_MONOTONIC, clock_gettime, sched_yield, usleep, write,
                   {blocks}, {functions}}};
    char *arena = own[{first_block}];
    void *memories[] = {{own, {memories}}};
    {master_symbol}(memories, 0, 0);
}}
"""


def create_emulated_driver(executor, directory):
    """Return a function that runs the driver in an Arm process, which maps the same blocks."""
    executable, config, (_, *blocks) = executor.executable, executor.config, executor.pool.blocks
    block_offsets = zip(blocks, config.block_offsets, strict=True)
    source = LAUNCHER.format(
        declarations=", ".join(f"{name}(void **, long, long)" for name in executable.objects),
        field_count=executable.worker_field_count,
        blocks=", ".join(f"MAP({block.descriptor}, {len(block)}, {offset})" for block, offset in block_offsets),
        functions=", ".join(executable.objects),
        first_block=ProcessField.BLOCKS,
        memories=", ".join(f"arena + {offset}" for offset in config.driver_offsets),
        master_symbol=executable.master_symbol,
    )
    (directory / "launcher.c").write_text(source)
    for name, code in executable.objects.items():
        (directory / f"{name}.o").write_bytes(code)
    subprocess.run([GCC, "-static", "-o", directory / "launcher", *directory.glob("*.[co]")], check=True)
    return lambda: subprocess.run([QEMU, directory / "launcher"], pass_fds=[b.descriptor for b in blocks], check=True)


@pytest.mark.parametrize("name", CASES)
def test_neon_gives_the_bits_of_this_machine(name, tmp_path):
    """Six steps' losses, then weights and moments, then outputs."""
    case = CASES[name]
    with start_engine(case) as engine:
        expected = compute_outcome(engine, case)
    with (
        mock.patch("partrain_workers.executor.DriverFunction"),
        start_engine(case, target=Target.from_name("neon")) as engine,
    ):
        engine.executor.run_driver = create_emulated_driver(engine.executor, tmp_path)
        assert compute_outcome(engine, case) == expected
        # The activations case has no weights to transform.
        assert any(row.name == "transform" for row in engine.get_profile()) == (name != "activations")
