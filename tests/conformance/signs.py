"""An eigenvector or a singular vector may have either sign, so such entries give what is free of it."""

_SINGULAR = {
    "linalg.svd": lambda vh: vh.mT,
    **dict.fromkeys(("svd", "svd_lowrank", "pca_lowrank"), lambda v: v),
}
"""How each gives the right vectors as columns."""


def without_free_signs(entry):
    operator = entry.get_op()

    def call(*args, **kwargs):
        results = operator(*args, **kwargs)
        if entry.name == "linalg.eigh":
            values, vectors = results
            return invariants(vectors, values, vectors)
        u, values, v = results
        return invariants(u, values, _SINGULAR[entry.name](v))

    return call if entry.name in (*_SINGULAR, "linalg.eigh") else operator


def invariants(u, values, v):
    """The values, the vectors' magnitudes, the matrix that they make, and proof that they are orthonormal.

    The last is all that defines the further vectors of `full_matrices`.
    """
    left, right = (each[..., : values.shape[-1]] for each in (u, v))
    products = [each.detach().mT @ each.detach() for each in (u, v)]
    return values, left.abs(), right.abs(), (left * values[..., None, :]) @ right.mT, *products
