"""Staged loads and stores, without bounds checks."""

import contextlib
from collections.abc import Iterator

from partrain_workers.dtypes import DType
from partrain_workers.staging.function import get_current_function
from partrain_workers.staging.indices import UNBOUNDED, Condition, Index, Int, create_index, format_operand
from partrain_workers.staging.vectors import LLVM_TYPES, Vector, constant, splat
from partrain_workers.target import LANES


class Memory:
    """An array of `dtype` that the function's caller supplies. Indices count elements; bools take one bit each."""

    def __init__(self, dtype: DType = DType.FLOAT32) -> None:
        self.dtype = dtype

    def get_pointer(self) -> str:
        """Return the SSA name of the pointer to element 0."""
        return get_current_function().get_pointer(self)

    def get_address(self, index: Int, dtype: DType | None = None, *, hoist: bool = False) -> str:
        """Return the SSA name of a pointer to element `index` of type `dtype`, computed outside loops if `hoist`.

        Indices that differ by a constant share a base register and differ in the displacement.
        """
        emit_pure, pointer = get_current_function().emit_pure, self.get_pointer()
        element, index = ("i8", index // 8) if self.dtype == DType.BOOL else (LLVM_TYPES[dtype or self.dtype], index)
        if isinstance(index, Index):
            for term, factor in sorted(index.terms.items()):
                pointer = emit_pure(
                    f"getelementptr {element}, ptr {pointer}, i64 {format_operand(Index({term: factor}, 0))}"
                )
            index = index.constant
        return (
            (emit_pure if hoist else get_current_function().emit_free)(
                f"getelementptr {element}, ptr {pointer}, i64 {index}"
            )
            if index
            else pointer
        )

    def load(self, index: Int, width: int = LANES, *, dtype: DType | None = None, volatile: bool = False) -> Vector:
        """Load `width` elements from `index`, reading the array as `dtype` if that is given.

        A `volatile` load is never replaced by a register that an earlier load filled.
        """
        vector = constant(0, dtype or self.dtype, width)
        if get_current_function().is_prefetching:
            self.prefetch(index)
            return vector
        return vector.emit_result(
            f"load {'volatile ' * volatile}{vector.type}, ptr {self.get_address(index, dtype)}, align 1"
        )

    def gather(self, index: Int, offsets: Vector, dtype: DType) -> Vector:
        """Load the elements `index` + `offsets`, an int32 vector, of an array of `dtype`."""
        function, vector, pointers_type = get_current_function(), constant(0, dtype), f"<{LANES} x ptr>"
        base = self.get_address(index, dtype)
        pointers = function.emit(f"getelementptr {LLVM_TYPES[dtype]}, ptr {base}, {offsets.type} {offsets.name}")
        mask = constant(1, DType.BOOL)
        arguments = (pointers_type, pointers), ("i32", "1"), (mask.type, mask.name), (vector.type, "poison")
        return vector.emit_result(function.format_call(vector.type, f"llvm.masked.gather.{dtype}", *arguments))

    def load_broadcast(self, index: Int, width: int = LANES) -> Vector:
        """Load element `index` into all `width` lanes."""
        if get_current_function().is_prefetching:
            return constant(0, self.dtype, width)
        return splat(
            get_current_function().emit_free(f"load {LLVM_TYPES[self.dtype]}, ptr {self.get_address(index)}"),
            self.dtype,
            width,
        )

    def load_invariant(self, index: Int, *, is_scalar: bool = True) -> Vector:
        """As `load_broadcast` if `is_scalar`, else `load`, hoisted out of loops. The function must not write it."""
        function, vector = get_current_function(), constant(0, self.dtype)
        if function.is_prefetching:
            return vector
        address = self.get_address(index, hoist=True)
        if is_scalar:
            return splat(
                function.emit_pure(f"load {LLVM_TYPES[self.dtype]}, ptr {address}"), self.dtype, LANES, hoist=True
            )
        return Vector(function.emit_pure(f"load {vector.type}, ptr {address}, align 1"), self.dtype)

    def store(self, index: Int, vector: Vector) -> None:
        """Store `vector` from element `index`."""
        if get_current_function().is_prefetching:
            self.prefetch(index)
        else:
            get_current_function().written.add(self)
            get_current_function().emit_statement(
                f"store {vector.type} {vector.name}, ptr {self.get_address(index)}, align 1"
            )

    def store_nontemporal(self, index: Int, vector: Vector) -> None:
        """Store `vector`, a full cache line, at the line-aligned `index`, bypassing the cache."""
        function = get_current_function()
        function.written.add(self)
        function.has_nontemporal_stores = True
        function.emit_statement(
            f"store {vector.type} {vector.name}, ptr {self.get_address(index)}, align 64, !nontemporal !{{i32 1}}"
        )

    def prefetch(self, index: Int, level: int = 2) -> None:
        """Prefetch element `index` of a float32 array into the L2 cache. `index` may be out of bounds."""
        if self.dtype == DType.FLOAT32:
            hints = [("i32", hint) for hint in ("0", str(4 - level), "1")]
            get_current_function().emit_statement(
                get_current_function().format_call("void", "llvm.prefetch.p0", ("ptr", self.get_address(index)), *hints)
            )

    def load_index(self, index: Int, lower: int = 0, upper: int = UNBOUNDED) -> Index:
        """Load the int64 at `index` with acquire ordering. It must lie within `lower..upper` inclusive."""
        return create_index(
            get_current_function().emit(f"load atomic i64, ptr {self.get_address(index)} acquire, align 8"),
            lower,
            upper,
        )

    def store_index(self, index: Int, value: Int) -> None:
        """Store `value` as the int64 at `index` with release ordering."""
        get_current_function().written.add(self)
        get_current_function().emit_statement(
            f"store atomic i64 {format_operand(value)}, ptr {self.get_address(index)} release, align 8"
        )

    def compare_exchange(self, index: Int, expected: Int, value: Int) -> Condition:
        """Atomically set the int64 at `index` to `value` if it equals `expected`. Return whether it did."""
        address = self.get_address(index)
        operands = f"i64 {format_operand(expected)}, i64 {format_operand(value)}"
        exchange = f"cmpxchg ptr {address}, {operands} acq_rel acquire"
        return Condition(
            get_current_function().emit(f"extractvalue {{i64, i1}} {get_current_function().emit(exchange)}, 1")
        )


class StackArray(Memory):
    """An array of `size` elements on the stack. It stays in registers if every index is a constant."""

    def __init__(self, size: int, dtype: DType = DType.FLOAT32) -> None:
        super().__init__(dtype)
        self.pointer = get_current_function().allocate_stack(f"[{size} x {LLVM_TYPES[dtype]}]")

    def get_pointer(self) -> str:
        return self.pointer

    def prefetch(self, index: Int, level: int = 2) -> None:
        """Emit nothing: the stack is already cached."""


@contextlib.contextmanager
def emit_as_prefetch() -> Iterator[None]:
    """Emit the loads and stores staged in this context as prefetches of the same addresses."""
    get_current_function().is_prefetching = True
    yield
    get_current_function().is_prefetching = False
