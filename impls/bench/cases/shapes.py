"""The standard workloads."""

import math

import numpy as np

from ..harness.workload import Workload

NAMED = {
    "three-logits": Workload((1, 3)),
    "classifier": Workload((256, 1000)),
    "attention": Workload((12, 512, 512)),
    "vocabulary": Workload((32, 50257)),
}

SIZE_SWEEP = [Workload((row_count, 1000)) for row_count in (1, 4, 16, 64, 256, 1024, 4096, 16384)]

GRID = [
    Workload((1, 3)),
    Workload((32, 10)),
    Workload((100000, 3)),
    Workload((60000, 10)),
    Workload((4096, 128)),
    Workload((256, 1000)),
    Workload((12288, 1024)),
    Workload((1, 50257)),
    Workload((64, 128256)),
    Workload((1, 16777216)),
    Workload((8, 21, 128, 128), axis=1),
    Workload((1024, 4096), axis=0),
    Workload((60000, 10), "float64"),
    Workload((256, 1000), "float64"),
    Workload((32, 50257), "float64"),
    Workload((32, 50257), "float16"),
]

DEVICE_OPS = ("softmax", "log_softmax", "softmax_vjp", "cross_entropy_and_grad")
_DEVICE_ROW_LENGTHS = (10, 128, 1024, 8192, 50257, 131072, 262144)


def make_odd_grid(seed: int) -> list[Workload]:
    """Return `GRID` with each length other than 1 scaled by 0.5 to 2, and made odd."""
    rng = np.random.default_rng(seed)

    def perturb_length(length: int) -> int:
        return length if length == 1 else max(3, int(length * 2 ** rng.uniform(-1, 1)) | 1)

    return [
        workload._replace(shape=tuple(map(perturb_length, workload.shape))) for workload in GRID
    ]


def make_device_workloads(platform: str) -> list[Workload]:
    """Return asv's arrays: several times a GPU's L2 cache, or small ones for a CPU dry run."""
    size = 2**27 if platform == "gpu" else 2**20
    shapes = [(math.ceil(size / length), length) for length in _DEVICE_ROW_LENGTHS]
    shapes.append((2, size // 2))
    return [Workload(shape, dtype) for dtype in ("float32", "bfloat16") for shape in shapes]
