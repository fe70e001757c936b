"""bfloat16 products. A processor without the instruction runs its emulation."""

from dataclasses import replace

import numpy as np
import pytest

from partrain.engine.compilation import CompileRequest, compile_graph
from partrain.errors import InputError
from partrain.models.weights import compute_digest
from partrain.passes.algorithms import set_precision
from partrain_workers.target import Target
from tests.kernels.cases import REGRESSION, Case
from tests.kernels.checks import WIDE_TARGET, check_training, start_engine, trace_case
from tests.kernels.test_channel_lanes import CASES


def convert_to_bfloat16(case, **changes):
    case = replace(case, **changes)
    vars(case)["graph"] = set_precision(case.graph, "bfloat16")
    return case


def round_to_bfloat16(values):
    """Round the mantissa to 8 bits. NumPy rounds ties to even."""
    mantissas, exponents = np.frexp(np.float64(values))
    return np.ldexp(np.round(mantissas * 256) / 256, exponents)


@pytest.mark.parametrize(("input_count", "output_count", "size"), [(40, 20, 15), (150, 200, 3)])
def test_products_are_exact_sums_of_rounded_operands(input_count, output_count, size):
    layers = f"conv({input_count},1) conv({output_count},1,bias=none)"
    case = convert_to_bfloat16(Case(layers, (3, size, size), batch_size=11, loss=REGRESSION))
    first, second = trace_case(case)
    x, weight, gradient = map(round_to_bfloat16, (first.outmaps, case.weights["1/kernel"][:, :, 0, 0], second.errors))
    for actual, expected in (
        (second.outmaps, np.einsum("oi,niyx->noyx", weight, x)),
        (first.errors, np.einsum("oi,noyx->niyx", weight, gradient)),
        (second.delta_kernel[:, :, 0, 0], np.einsum("noyx,niyx->oi", gradient, x) / case.batch_size),
    ):
        assert np.linalg.norm(actual - expected) < 1e-6 * np.linalg.norm(expected)


NAMES = "several leaves of a deep pointwise convolution", "unfolded windows"


@pytest.mark.parametrize("name", NAMES)
def test_training_is_close_to_the_reference(name):
    check_training(convert_to_bfloat16(CASES[name], tolerance=2e-2), guarded=True)


@pytest.mark.parametrize("name", NAMES)
def test_results_are_independent_of_worker_count_register_count_and_batch(name):
    case, digests = convert_to_bfloat16(CASES[name]), set()
    for options in ({}, {"worker_count": 2, "core_count": 7}, {"target": WIDE_TARGET}):
        with start_engine(case, **options) as engine:
            engine.train(0, seconds=0)
            digests.add(compute_digest(engine.read_weights()))
            np.testing.assert_array_equal(engine.evaluate(case.images[2:3])[0], engine.evaluate(case.images)[0][2:3])
    assert len(digests) == 1


def test_the_instruction_is_compiled_for_a_processor_that_has_it():
    target = Target("x86_64-unknown-linux-gnu", "znver4", "+avx512f,+avx512bf16")
    graph = set_precision(Case("conv(64,1) conv(64,1)", (3, 7, 7)).graph, "bfloat16")
    objects = compile_graph(CompileRequest(graph, None, None, 1, 1, target, guarded=False)).executable.objects
    # An EVEX prefix of four bytes, with the map 0F38 and the prefix F3, then the opcode 52.
    assert any(
        code[i] == 0x62 and code[i + 1] & 3 == 2 and code[i + 2] & 3 == 2 and code[i + 4] == 0x52
        for code in objects.values()
        for i in range(len(code) - 4)
    )


def test_a_model_without_bfloat16_kernels_is_refused():
    with pytest.raises(InputError, match=r"not available for conv\(4,9\)"):
        set_precision(Case("conv(4,9)", (3, 12, 12)).graph, "bfloat16")
