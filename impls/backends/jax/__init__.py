"""The jax backend: the jitted `formulas`, differentiable to any order in either mode."""

from impls.backends.jax import formulas
from impls.backends.jax.compilation import compile_formula
from impls.core.backend import BackendImplementation, accepts_operands
from impls.core.spec import OpSpec
from impls.core.types import OpFunction


class _JaxBackend(BackendImplementation):
    array_library = "jax"

    def supports_device(self, spec: OpSpec) -> bool:
        return spec.framework == "jax" or super().supports_device(spec)

    def supports(self, spec: OpSpec) -> bool:
        return accepts_operands(getattr(formulas, spec.kernel_name, None), spec)

    def compile(self, spec: OpSpec) -> OpFunction:
        # All frameworks share one jitted function, and so its compiled programs.
        return compile_formula(spec._replace(framework="jax", device=""))


BACKEND = _JaxBackend()
