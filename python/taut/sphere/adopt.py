"""Turns the DISCO layers of torch-harmonics into Taut's."""

import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from taut.sphere.arguments import ArgumentError
from taut.sphere.layers import DiscreteContinuousConvS2, DiscreteContinuousConvTransposeS2
from taut.sphere.plan import Plan

Model = TypeVar("Model", bound=nn.Module)

LAYERS = {layer.__name__: layer for layer in (DiscreteContinuousConvS2, DiscreteContinuousConvTransposeS2)}


def _is_peer_class(cls: type) -> bool:
    return cls.__module__.split(".")[0] == "torch_harmonics" and "DiscreteContinuousConv" in cls.__name__


def _plan_of(name: str, layer: Any) -> Plan:
    """The peer's layers record neither their grids nor their mode, so the table itself is taken over."""
    if layer.psi_vals.is_meta or layer.psi_vals.dtype.itemsize < 4:
        state = "has no data" if layer.psi_vals.is_meta else f"was rounded to {layer.psi_vals.dtype}"
        raise ArgumentError(f"the filter table of {name!r} {state}; call accelerate() before converting the model")
    indices = (layer.psi_ker_idx, layer.psi_row_idx, layer.psi_col_idx)
    return Plan.from_entries(
        (int(layer.nlat_in), int(layer.nlon_in)),
        (int(layer.nlat_out), int(layer.nlon_out)),
        layer.weight.shape[2],
        LAYERS[type(layer).__name__].transposed,
        *(items.to("cpu", torch.int64).numpy() for items in indices),
        layer.psi_vals.to("cpu", torch.float64).numpy(),
    )


def accelerate(model: Model) -> Model:
    """Changes the layers in place, so that their parameters, hooks and every reference to them stay valid."""
    plans: list[tuple[Any, Plan]] = []
    for name, layer in model.named_modules():
        if _is_peer_class(type(layer)) and type(layer).__name__ in LAYERS and "forward" not in vars(layer):
            plans.append((layer, _plan_of(name, layer)))
        elif any(map(_is_peer_class, type(layer).__mro__)):
            warnings.warn(
                f"{name!r} ({type(layer).__name__}) is left as it is: only the two plain serial layers are swapped",
                RuntimeWarning,
                stacklevel=2,
            )
    # Only now, so that an error leaves the model whole.
    for peer, plan in plans:
        for table in [key for key in [*peer._buffers, *vars(peer)] if key.startswith("psi")]:
            delattr(peer, table)
        peer.__class__ = LAYERS[type(peer).__name__]
        peer.out_per_group = peer.weight.shape[0] // peer.groups
        peer._use_plan(plan)
    return model
