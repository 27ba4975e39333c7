"""The schema, derivative rule and decomposition of every op, in one module for each family."""

from impls.ops import (
    cross_entropy,
    information,
    jacobian,
    linear,
    log_probs,
    segments,
    selection,
    softmax,
)

OP_SCHEMAS = {
    schema.name: schema
    for family in (
        softmax,
        jacobian,
        cross_entropy,
        information,
        log_probs,
        selection,
        linear,
        segments,
    )
    for schema in family.SCHEMAS
}
