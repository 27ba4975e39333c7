"""The parameters and outputs that several op families share."""

from impls.core.parameters import (
    Axis,
    Logits,
    Mask,
    ResultDtype,
    Softcap,
    Temperature,
    WideResultDtype,
)
from impls.core.schema import Output
from impls.core.types import Array, Axes

type AxisArgument = int | Axes | None
type TemperatureArgument = Array | float

X = Logits("x", "*batch classes")
AXES, SINGLE_AXIS = Axis("axis"), Axis("axis", is_single=True)
TEMPERATURE = Temperature("temperature")
SOFTCAP = Softcap("softcap")
WHERE = Mask("where", "*batch classes")
DTYPE, WIDE_DTYPE = ResultDtype("dtype"), WideResultDtype("dtype")
PER_ELEMENT_OUTPUT = Output("out", "*batch classes")
GRADIENT_OUTPUT = PER_ELEMENT_OUTPUT._replace(gradient_of="x")
