"""What each optimizer keeps for a parameter and borrows to update it, as plain data that the planner can use."""

from collections.abc import Collection

from mpipe.config.settings import Optimizer
from mpipe.hardware.kernels import Kernel
from mpipe.model.spec import TensorSpec


def momentum(options: Optimizer) -> float:
    return (0.99 if options.name == "nag" else 0.0) if options.momentum is None else options.momentum


def has_fused_step(options: Optimizer, fused: Collection[Kernel]) -> bool:
    """Such a step borrows no memory."""
    return options.name in ("adam", "adamw") and "adam" in fused


def state_names(options: Optimizer) -> tuple[str, ...]:
    if options.name == "adafactor":
        return ("row_sq", "column_sq") + ("exp_avg",) * (options.beta1 is not None)
    if options.name in ("nag", "sgd"):
        return ("momentum",) * (momentum(options) > 0)
    return ("exp_avg", "exp_avg_sq")


def state_shapes(options: Optimizer, spec: TensorSpec, rows: int) -> dict[str, tuple[int, ...]]:
    """The fp32 tensors for so many rows of a parameter."""
    if not spec.trained or not rows:
        return {}
    shapes = dict.fromkeys(state_names(options), (rows, *spec.shape[1:]))
    if options.name == "adafactor":
        shapes["row_sq"], shapes["column_sq"] = (rows,), (len(spec.matrices) or 1, *spec.shape[1:])
    return shapes


def scratch_bytes(options: Optimizer, spec: TensorSpec, is_narrow: bool, chunk: int, alignment: int = 1) -> int:
    """The temporaries of its update. `is_narrow`: it has no fp32 copy, so it is widened and rounded with noise."""
    noise = chunk * is_narrow
    if options.name != "adafactor":
        return 4 * (2 * chunk * is_narrow + noise)
    heights = [len(matrix.rows) for matrix in spec.matrices] or [1]
    heads = spec.shape[0] // sum(heights)

    def of_matrix(height: int) -> int:
        at_once = min(max(chunk // (height * spec.row_size), 1), heads)
        rows, part = at_once * height, at_once * height * spec.row_size
        beside = part if is_narrow and options.beta1 is None else rows
        sums = -(-heads // at_once) * (4 + max(alignment, 4))
        return 4 * (part + beside + spec.row_size + noise) + sums

    return max(map(of_matrix, heights))
