"""The function being staged: its instructions as LLVM IR text, and the memories that they access."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from partrain_workers.target import Target

_current_function: ContextVar[Function] = ContextVar("function")
get_current_function = _current_function.get

PARTITION_SCALE = 2**20
"""A function's `start` and `stop` arguments are fractions of its work with this denominator."""
_VALUE_NAME = re.compile(r"%v(\d+)")


class Function:
    """A builder for one native function `void (ptr* memories, i64 start, i64 stop)` on `target`.

    `memories` take the first argument indices. Any other memory gets the next index when it is first accessed.
    """

    def __init__(self, target: Target, memories: Sequence[Hashable] = ()) -> None:
        self.target = target
        self.memories = {memory: index for index, memory in enumerate(memories)}
        self.written: set[Hashable] = set()
        self.is_partitioned = False
        """Whether a call computes only the partition from `start` to `stop`."""
        self.is_prefetching = False
        """While set, loads and stores are emitted as prefetches of their cache lines."""
        self.has_nontemporal_stores = False
        """Only a fence orders such stores before the end of the work item."""
        self.instruction_count = 0
        """An estimate of the instructions that one call executes."""
        self.trip_count = 1
        """The product of the trip counts of the open loops."""
        self.scopes: list[list[str]] = [[], []]
        """The lines of the entry block, of the body, and of each open loop and conditional."""
        self.lines = self.scopes[-1]
        self.depths: list[int] = []
        """The scope depth of each SSA value, by value index."""
        self.allocations: list[str] = []
        self.declarations: dict[str, None] = {}
        self.pure_values: dict[str, str] = {}
        self.hoisted: dict[Hashable, Any] = {}
        # Deferring variables' stores to the end of the basic block makes the text a third as long.
        self.variable_values: dict[str, Any] = {}
        self.pending_stores: dict[str, str] = {}

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the function that staged operations emit into."""
        with _current_function.set(self):
            yield

    def create_name(self, depth: int | None = None) -> str:
        """Return a new SSA name that belongs to the scope at `depth`, by default the innermost."""
        self.depths.append(len(self.scopes) - 1 if depth is None else depth)
        return f"%v{len(self.depths) - 1}"

    def get_depth(self, text: str) -> int:
        """Return the depth of the outermost scope in which every value named in `text` is defined."""
        return max([self.depths[int(index)] for index in _VALUE_NAME.findall(text)], default=0)

    def emit_statement(self, instruction: str) -> None:
        """Emit an `instruction` that has no result."""
        self.instruction_count += 0 if self.is_prefetching else self.trip_count
        self.lines.append(instruction)

    def emit(self, instruction: str) -> str:
        """Emit `instruction` and return the name of its result."""
        self.instruction_count += 0 if self.is_prefetching else self.trip_count
        return self.emit_free(instruction)

    def emit_free(self, instruction: str) -> str:
        """As `emit`, for an `instruction` that folds into another and so does not add to `instruction_count`."""
        name = self.create_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def emit_pure(self, instruction: str) -> str:
        """As `emit`, for an `instruction` without side effects: once, in the outermost scope that has its operands."""
        if (name := self.pure_values.get(instruction)) is None:
            depth = self.get_depth(instruction)
            name = self.pure_values[instruction] = self.create_name(depth)
            self.scopes[depth].append(f"{name} = {instruction}")
        return name

    def format_call(self, result_type: str, intrinsic: str, *arguments: tuple[str, str]) -> str:
        """Declare `intrinsic` and return the text of a call to it. Each argument is an LLVM type and a value."""
        argument_types = ", ".join(llvm_type for llvm_type, _ in arguments)
        self.declarations[f"declare {result_type} @{intrinsic}({argument_types})"] = None
        return f"call {result_type} @{intrinsic}({', '.join(map(' '.join, arguments))})"

    def hoist[T](self, key: Hashable, emit_value: Callable[[], T]) -> T:
        """Stage `emit_value`, which must not branch, in the entry block, once for each `key`. Return its result."""
        if key not in self.hoisted:
            saved = self.lines, self.scopes, self.trip_count, self.is_prefetching
            self.lines, self.scopes, self.trip_count, self.is_prefetching = self.scopes[0], self.scopes[:1], 1, False
            self.hoisted[key] = emit_value()
            self.lines, self.scopes, self.trip_count, self.is_prefetching = saved
        value: T = self.hoisted[key]
        return value

    def allocate_stack(self, llvm_type: str) -> str:
        """Return the name of a pointer to a new stack slot of `llvm_type`."""
        name = self.create_name(0)
        self.allocations.append(f"{name} = alloca {llvm_type}, align 64")
        return name

    def get_pointer(self, memory: Hashable) -> str:
        """Return the name of the pointer to `memory`, which becomes an argument if it is not one yet."""
        index = self.memories.setdefault(memory, len(self.memories))
        entry = self.emit_pure(f"getelementptr ptr, ptr %memories, i64 {index}")
        return self.emit_pure(f"load ptr, ptr {entry}")

    def emit_branch(self, instruction: str, next_label: str) -> None:
        """End the basic block with the terminator `instruction`, and open the block `next_label`."""
        self.lines += [f"store {value}, ptr {pointer}" for pointer, value in self.pending_stores.items()]
        self.lines += [instruction, f"{next_label[1:]}:"]
        self.variable_values.clear()
        self.pending_stores.clear()

    @contextlib.contextmanager
    def open_scope(self, trip_count: int = 1) -> Iterator[None]:
        """Open a scope that runs about `trip_count` times.

        Emit the branch into it as its first line, so that `emit_pure` can still append to the enclosing scope.
        """
        saved = self.lines, self.trip_count
        self.scopes.append([])
        self.lines, self.trip_count = self.scopes[-1], self.trip_count * trip_count
        yield
        self.lines, self.trip_count = saved
        self.lines += self.scopes.pop()

    def render(self) -> str:
        """Return an LLVM module that defines @function. Unless `is_partitioned`, it runs only when `start` is 0."""
        entry, body = self.scopes
        return "\n".join(
            [
                "define void @function(ptr %memories, i64 %start, i64 %stop) nounwind",
                '"min-legal-vector-width"="512" "prefer-vector-width"="512" {',
                *self.allocations,
                *entry,
                "%first = icmp eq i64 %start, 0",
                f"br i1 {'true' if self.is_partitioned else '%first'}, label %body, label %end",
                "body:",
                *body,
                *["fence seq_cst"] * self.has_nontemporal_stores,
                "br label %end\nend:\nret void\n}",
                *self.declarations,
            ]
        )
