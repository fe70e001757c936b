"""Ops that write an activation to memory. All other activations exist only inside a fused loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from partrain.ir.fusion import Access, Fusion
from partrain.ir.node import AddNode, Gradients, Node, Op
from partrain.kernels.lazy_tensor import LazyTensor
from partrain.kernels.program_builder import ProgramBuilder


@dataclass(frozen=True)
class Store(Op):
    """Ends a fused loop. A `packed` tensor has no padding between channels; Python can read a `persistent` one."""

    packed: bool = False
    persistent: bool = False

    def build_gradient(self, node: Node, output_gradient: str, add_node: AddNode) -> Gradients:
        return Gradients([add_node(self, output_gradient)])

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion()

    def emit_kernel(self, program: ProgramBuilder, node: Node, inputs: LazyTensor) -> LazyTensor:
        return program.store(inputs, packed=self.packed, persistent=self.persistent)


class Sink(Op):
    """An op whose result is not part of any fused loop. It reads its leading inputs as `input_access` says."""

    input_access: Sequence[Access] = ()

    def get_input_access(self, node: Node, *inputs: Fusion) -> Sequence[Access]:
        return [*self.input_access, *[Access.STORED] * len(inputs)][: len(inputs)]

    def infer_fusion(self, node: Node, *inputs: Fusion) -> Fusion:
        return Fusion()
