"""The cards that can be simulated. `dataclasses.replace` makes others."""

from dataclasses import dataclass

GIB = 2**30


@dataclass(frozen=True)
class Spec:
    """A card together with the software that is installed for it."""

    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    shared_memory: int  # The most that one block can ask for, in bytes.
    flash: bool = True  # Whether torch was built with its flash attention kernel.
    triton: bool = True  # Whether Triton can be imported.
    hip: str | None = None  # `torch.version.hip`, which is set on ROCm.


H100 = Spec("NVIDIA H100 80GB HBM3", (9, 0), 80 * GIB, 132, 227 * 1024)
RTX_4090 = Spec("NVIDIA GeForce RTX 4090", (8, 9), 24 * GIB, 128, 99 * 1024)
RTX_4090_WINDOWS = Spec("NVIDIA GeForce RTX 4090", (8, 9), 24 * GIB, 128, 99 * 1024, flash=False, triton=False)
T4 = Spec("Tesla T4", (7, 5), 15 * GIB, 40, 64 * 1024)
MI300X = Spec("AMD Instinct MI300X", (9, 4), 192 * GIB, 304, 64 * 1024, hip="7.0")
