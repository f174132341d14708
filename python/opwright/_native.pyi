from typing import Any, TypeAlias

# (size, origin, index, axis); see src/core/shapes.h.
Dim: TypeAlias = tuple[int, str, int, int]

# A tensor of a program: its handle, the number and dtype there, and the address of the stand-in.
Origin: TypeAlias = tuple[object, int, int, int]

version: str

def run(op: int, /, *inputs_attrs_out_mask: object) -> Any: ...
def run_kernel(op: int, /, *inputs_attrs_keep_layouts_mask: object) -> Any: ...
def reference(op: int, /, *inputs_attrs_out_mask: object) -> Any: ...
def golden(op: int, /, *inputs_attrs_progress_mask: object) -> Any:
    """The reference with float64 results. `progress` is an ow_progress; see src/core/progress.h."""

def draw(
    line: str, seed: int, /
) -> tuple[tuple[bytearray, str, tuple[int, ...], tuple[int, ...], int] | None, ...]:
    """Each input of a problem line: its memory, dtype, shape, strides and byte offset."""

# The grammar of problem lines; see tools/problem/words.h.
def split_words(text: str, /) -> list[str]: ...
def read_settings(op: str, text: str, numbers: tuple[str, ...], /) -> list[tuple[str, str]]:
    """Each name with its value. `numbers` names the bare words. Layouts are checked and dropped."""

def split_tensor(value: str, /) -> tuple[str, str, str]:
    """The dtype, the shape in its brackets, and the rest. Each may be empty."""

def bench(*argv: bytes) -> int: ...
def parse_dims(text: str, /) -> tuple[int, ...] | None: ...
def tolerance_bounds(magnitudes: object, dtype: str, tolerance: float, roundings: int, /) -> None:
    """Replaces each value of a dense float64 array by its bound; see tools/problem/tolerance.h."""

def infer(
    op: int, /, *inputs_attrs: object
) -> tuple[tuple[tuple[str | None, tuple[Dim, ...]], ...], tuple[tuple[str, Dim, Dim], ...], float]:
    """Gives the outputs, the steps and the operation count.

    An input is None, (dtype, shape), or (dtype, shape, the index of a CUDA device or -1).
    """

def program_create(threads: int, /) -> object: ...
def program_tensor(handle: object, dtype: str, stand_in: object, /) -> Origin: ...
def program_finish(handle: object, slots: tuple[object, ...], inputs: int, /) -> int:
    """Gives the size of the workspace."""

def program_run(handle: object, slots: tuple[object, ...], workspace: object, /) -> None: ...
def fingerprint(objects: tuple[object, ...], /) -> int:
    """A hash of each one's class, the identities in a dict, and the memory of a torch tensor."""

def groups_layout(packed: object, /) -> tuple[str, int, int, str, tuple[bool, bool, bool, bool]]:
    """The kind, group size, k and scale dtype, and which of the optional tensors are there."""

def count_plans() -> tuple[int, int]:
    """How many plans for the CPU this process has made, and how many of them are cached."""

def describe() -> tuple[dict[str, Any], ...]: ...
def bind_host(hooks: dict[str, object], /) -> None: ...
def bind_programs(hooks: dict[str, object], /) -> None: ...
def bind_torch(hooks: dict[str, object], /) -> None: ...
def set_num_threads(threads: int, /) -> None: ...
def get_num_threads() -> int: ...
def gpu_name(index: int, /) -> str: ...
def synchronize(gpu: int, /) -> None: ...
def mkl_is_slow() -> bool:
    """That field of the tuning table, for this CPU."""

def machine() -> tuple[str, str, int, int]:
    """The CPU's name, the tier, and the bytes of L1 and L2."""
