"""The processor that code is compiled for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

LANES = 16
"""The lanes in a staged vector on every target. Targets with narrower registers use several for each vector."""


@dataclass(frozen=True)
class Target:
    """An LLVM target `triple`, `cpu` name and comma-separated `features`."""

    triple: str
    cpu: str
    features: str

    @staticmethod
    @functools.cache
    def from_name(name: str) -> Target:
        """Return the target `name`: host, avx2 (x86-64 without AVX-512) or neon (Linux on Arm)."""
        if name == "host":
            return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
        if name == "avx2":
            return Target(llvm.get_process_triple(), "x86-64-v3", "+avx2,+fma")
        if name == "neon":
            return Target("aarch64-unknown-linux-gnu", "generic", "+neon")
        raise ValueError(f"Unknown target {name!r}. Choose host, avx2 or neon.")

    @staticmethod
    def get_default() -> Target:
        """Return the target that PARTRAIN_TARGET names, by default the host."""
        return Target.from_name(os.environ.get("PARTRAIN_TARGET", "host"))

    @property
    def is_arm(self) -> bool:
        """Whether the architecture is 64-bit Arm."""
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def register_lanes(self) -> int:
        """The float32 lanes in one vector register."""
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx2" in features else 4

    @property
    def has_bfloat16(self) -> bool:
        """Whether the processor multiplies pairs of bfloat16 values in one instruction."""
        return "+avx512bf16" in self.features.split(",")

    @property
    def is_bfloat16_faster(self) -> bool:
        """Whether that instruction has the throughput of a float32 multiply-add. On Intel's cores it has less."""
        return self.has_bfloat16 and self.cpu.startswith("znver")

    @property
    def register_count(self) -> int:
        """The number of vector registers."""
        return 32 if self.is_arm or self.register_lanes == 16 else 16
