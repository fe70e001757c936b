"""Builds a model's graph from the layer notation."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from partrain.ir.graph import INPUT, OUTPUT, Graph, GraphBuilder
from partrain.ir.node import LAYERS, Layer
from partrain.ir.notation import Parser, Term, argument, format_notation, parse_notation
from partrain.ops import import_all_ops
from partrain.ops.merge import Add, Concat, Multiply
from partrain.shapes import Shape


def get_layers() -> dict[str, type[Layer]]:
    """Return all layers by keyword."""
    import_all_ops()
    return LAYERS


def _read_parenthesized_terms(parser: Parser) -> tuple[Term, ...]:
    parser.expect("(")
    terms = parser.read_terms()
    parser.expect(")")
    return terms


@dataclass(frozen=True)
class Block(Term):
    """A notation for a layer with two inputs: the output of `layers`, and their input."""

    layers: tuple[Term, ...] = argument(Parser.read_terms)

    def merge(self, output: str, value: str) -> tuple[Layer, list[str]]:
        """Return the op that combines the `output` of `layers` with the block's input `value`, and its inputs."""
        raise NotImplementedError


@dataclass(frozen=True)
class Residual(Block):
    """The output of `layers` plus their input, after `shortcut` if there is one."""

    keyword = "residual"
    shortcut: tuple[Term, ...] = argument(_read_parenthesized_terms, (), named=True)

    def __str__(self) -> str:
        shortcut = f",shortcut=({format_notation(self.shortcut)})" if self.shortcut else ""
        return f"residual({format_notation(self.layers)}{shortcut})"

    def merge(self, output: str, value: str) -> tuple[Layer, list[str]]:
        return Add(), [output, value]


class ConcatBlock(Block):
    """The input, then the output of `layers`, along the channels."""

    keyword = "concat"

    def merge(self, output: str, value: str) -> tuple[Layer, list[str]]:
        return Concat(), [value, output]


class MultiplyBlock(Block):
    """The input times the output of `layers`, as in squeeze-and-excitation."""

    keyword = "multiply"

    def merge(self, output: str, value: str) -> tuple[Layer, list[str]]:
        return Multiply(), [value, output]


def get_vocabulary() -> dict[str, type[Term]]:
    """Return the keywords that `--model` accepts. A layer with several inputs is written as a block."""
    layers = {keyword: layer for keyword, layer in get_layers().items() if layer.input_count == 1}
    return {**layers, **{block.keyword: block for block in (Residual, ConcatBlock, MultiplyBlock)}}


def parse_layers(text: str, class_count: int | None) -> tuple[Term, ...]:
    """Parse `text` without checking shapes. `class_count` is the value of `classes`. Raises InputError."""
    return parse_notation(text, get_vocabulary(), class_count)


def parse_model(text: str, input_shape: Shape, class_count: int | None = None) -> Graph:
    """Return the model `text` for samples of `input_shape`. Raises InputError if a layer does not fit its input."""
    terms, builder = parse_layers(text, class_count), GraphBuilder(Shape(*input_shape))
    output = _add_terms(builder, terms, INPUT, 0, itertools.count())
    return builder.build({OUTPUT: output}, format_notation(terms))


def _add_terms(builder: GraphBuilder, terms: Sequence[Term], value: str, depth: int, indices: Iterator[int]) -> str:
    """Append `terms`, which read `value`, and return their output. Layers are indexed in reading order."""
    for term in terms:
        index = next(indices)
        op: Layer
        if isinstance(term, Block):
            output = _add_terms(builder, term.layers, value, depth + 1, indices)
            if isinstance(term, Residual):
                value = _add_terms(builder, term.shortcut, value, depth + 1, indices)
            (op, inputs), title = term.merge(output, value), term.keyword
        else:
            assert isinstance(term, Layer)
            op, inputs, title = term, [value], str(term)
        value = builder.add(f"{term.keyword}_{index}", op, inputs, layer_index=index, title=title, depth=depth)
    return value
