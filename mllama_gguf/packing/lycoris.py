"""peft's LoKr and LoHa layers over a packed one. Its own take the shape of the weight's bytes for the matrix's."""

from typing import Any, Self

import torch
from peft.tuners import loha, lokr
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor


class _AsIfDense:
    """An adapter's layer, whose base has a weight of the matrix's shape."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def get_base_layer(self) -> Self:
        return self

    @property
    def weight(self) -> Tensor:
        base = self._layer.get_base_layer()
        return torch.empty(base.out_features, base.in_features, device="meta")


class _OverPacked:
    def get_delta_weight(self: Any, adapter_name: str, **options: Any) -> Tensor:
        return self.stock.get_delta_weight(_AsIfDense(self), adapter_name, **options)

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if check_adapters_to_merge(self, adapter_names) and not self.get_base_layer().weight.is_floating_point():
            raise ValueError("Cannot merge an adapter into a weight that is packed. It applies unmerged.")
        self.stock.merge(self, safe_merge, adapter_names)


class LoKrLinear(_OverPacked, lokr.Linear):
    stock = lokr.Linear


class LoHaLinear(_OverPacked, loha.Linear):
    stock = loha.Linear

    def create_adapter_parameters(self, adapter_name: str, r: int, shape: tuple[int, ...]) -> None:
        base = self.get_base_layer()
        super().create_adapter_parameters(adapter_name, r, (base.out_features, base.in_features))


FOR_PACKED = {kind.stock: kind for kind in (LoKrLinear, LoHaLinear)}
