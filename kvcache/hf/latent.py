"""Latent attention on the latent rows alone.

transformers expands every cached row into a key and a value for each head. The expansion is linear,
so it can be moved off the rows: onto the query before attention, and onto the result after it.
"""

from typing import Any

import torch

from kvcache.errors import UnsupportedError


class Expansion:
    """One layer's map from a latent row to each head's unrotated key and its value."""

    def __init__(self, module: Any, latent: Any, keys: Any, values: Any) -> None:
        """`keys` and `values` are what the model itself made of the new `latent` rows."""
        project, rank = getattr(module, "kv_b_proj", None), latent.shape[-1]
        if project is None:
            raise UnsupportedError("its latent attention has no kv_b_proj to expand the rows")
        plain = type(project) is torch.nn.Linear and not project._forward_hooks
        weight = project.weight if plain else project(torch.eye(rank, dtype=latent.dtype)).T
        by_head = weight.float().reshape(values.shape[1], -1, rank)
        self._unrotated = by_head.shape[1] - values.shape[-1]
        self._keys, self._values = by_head[:, : self._unrotated], by_head[:, self._unrotated :]

        theirs = torch.cat([keys[0, :, -1, : self._unrotated], values[0, :, -1]], dim=-1).float()
        error = torch.dist(by_head @ latent[0, 0, -1].float(), theirs)
        if error > max(1e-3, 8 * torch.finfo(values.dtype).eps) * theirs.norm():
            raise UnsupportedError("the model expands its latent rows by more than a linear map")

    def queries(self, query: Any) -> Any:
        """From [rows, heads, tokens, dim], queries for stored rows, whose rotated part is first."""
        query, edge = query.float(), self._unrotated
        absorbed = torch.einsum("bhtd,hdr->bhtr", query[..., :edge], self._keys)
        return torch.cat([query[..., edge:], absorbed], dim=-1)

    def outputs(self, attended: Any) -> Any:
        """From [rows, tokens, heads, latent values], the same with each head's own values."""
        return torch.einsum("bthr,hdr->bthd", attended, self._values)
