"""The programs of the operations on pairs of classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayes_jax._core.chernoff import BestBeta
from bayes_jax._kernels.cuda.program import THREADS, Kernel, Program
from bayes_jax._kernels.operations import Call

MAX_FEATURES = 32
"""A block keeps three triangles for each of its pairs in shared memory."""
TEAMS = 4096
"""This many teams of threads fill the largest card."""
MIN_TEAM_PAIRS = 4
"""A team sums the gradients of at least this many pairs, unless its class is in fewer."""
INPUTS = ("index", "means", "factors", "beta", "log_odds", "cotangents", "places", "spans")
OUTPUTS = ("best_beta", "k", "converged", "of_beta", "of_means", "of_factors")


def _supports(call: Call) -> bool:
    return call.parameters.means.shape[1] <= MAX_FEATURES and call.num_rows < 2**30


def _program(call: Call, teams: int, outputs: dict[str, jax.ShapeDtypeStruct], **inputs: Any) -> Program:
    features = call.parameters.means.shape[1]
    inputs |= {name: getattr(call.rows, name) for name in ("index", "beta", "log_odds")}
    inputs |= {"means": call.parameters.means, "factors": call.parameters.factors}
    return Program(
        "pairs.cuh",
        {"kFeatures": features},
        dict.fromkeys(INPUTS) | inputs,
        dict.fromkeys(OUTPUTS) | outputs,
        teams,
        -(-teams // (THREADS // (features + 1))),
    )


def _exponents(call: Call) -> Program:
    return _program(call, call.num_rows, call.result_types())


def _best_betas(call: Call) -> Program:
    """The kernel has an input named `beta`, so the result goes by another name."""
    types = call.result_types()
    return _program(call, call.num_rows, {"best_beta": types.pop("beta"), **types})


def _gradient(call: Call) -> Program:
    """Each class's places in the list of pairs are shared out evenly among its teams."""
    assert call.backward is not None
    classes, features = call.parameters.means.shape
    members = call.rows.index.ravel()
    splits = max(1, min(TEAMS, len(members) // MIN_TEAM_PAIRS) // classes)
    counts = jnp.zeros(classes, np.int32).at[members].add(1)[:, None]
    edges = jnp.minimum(-(-counts // splits) * np.arange(splits + 1, dtype=np.int32)[None], counts)
    edges += counts.cumsum(axis=0) - counts
    teams = classes * splits
    shapes = {
        "of_beta": (call.num_rows,),
        "of_means": (classes, splits, features),
        "of_factors": (classes, splits, features, features),
    }
    return _program(
        call,
        teams,
        {name: jax.ShapeDtypeStruct(shape, call.dtype) for name, shape in shapes.items()},
        cotangents=call.backward.cotangents["k"],
        places=jnp.argsort(members, stable=True).astype(np.int32),
        spans=jnp.stack([edges[:, :-1], edges[:, 1:]], axis=-1).astype(np.int32),
    )


def _sum_teams(call: Call, outputs: dict[str, Any]) -> dict[str, Any]:
    found = {
        "rows.beta": outputs["of_beta"],
        "parameters.means": outputs["of_means"].sum(axis=1),
        "parameters.factors": outputs["of_factors"].sum(axis=1),
    }
    return {path: found[path] for path in call.result_types()}


EXPONENTS = Kernel(_supports, lambda call, launch: launch(_exponents(call))["k"])
BEST_BETAS = Kernel(_supports, lambda call, launch: BestBeta(*launch(_best_betas(call)).values()))
GRADIENT = Kernel(_supports, lambda call, launch: _sum_teams(call, launch(_gradient(call))))
