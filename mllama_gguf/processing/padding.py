"""Rows of token ids as a batch, under transformers' keywords for padding and truncation."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from mllama_gguf.errors import InputError

MAX_PADDED_LENGTH = 1 << 20


class ModelInputs(dict[str, Any]):
    """A dict whose entries are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"The inputs have no {name!r}, only {', '.join(self)}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def to(self, *args: Any, **kwargs: Any) -> "ModelInputs":
        """As `Tensor.to`, except that ids and masks keep their types."""
        device = torch.empty(0, device="cpu").to(*args, **kwargs).device
        moves = any(not isinstance(each, torch.dtype | bool) for each in [*args, *kwargs.values()])

        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(*args, **kwargs) if tensor.is_floating_point() else tensor.to(device if moves else None)

        return ModelInputs({name: moved(each) if isinstance(each, Tensor) else each for name, each in self.items()})


@dataclass(frozen=True, kw_only=True)
class Padding:
    padding: bool | Literal["longest", "max_length", "do_not_pad"] = False
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | Literal["longest_first", "do_not_truncate"] | None = None
    max_length: int | None = None
    return_tensors: str | None = None
    return_attention_mask: bool | None = None

    def __post_init__(self) -> None:
        choices: dict[str, tuple[object, ...]] = {
            "padding": (True, False, "longest", "max_length", "do_not_pad"),
            "padding_side": ("left", "right"),
            "truncation": (True, False, None, "longest_first", "do_not_truncate"),
            "return_tensors": ("pt", None),
            "return_attention_mask": (True, False, None),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InputError(f"{name} must be one of {allowed}, got {getattr(self, name)!r:.80}.")
        for name in "max_length", "pad_to_multiple_of":
            size = getattr(self, name)
            if size is not None and not (isinstance(size, int) and 0 < size <= MAX_PADDED_LENGTH):
                raise InputError(f"{name} must be a whole number from 1 to {MAX_PADDED_LENGTH}, got {size!r:.80}.")
        if self.padding == "max_length" and self.max_length is None:
            raise InputError("padding='max_length' needs a max_length.")

    @property
    def limit(self) -> int | None:
        """The most tokens that a row keeps. As in transformers, a `max_length` by itself truncates."""
        by_itself = self.truncation is None and self.padding is False
        return self.max_length if by_itself or self.truncation in (True, "longest_first") else None

    def batch(self, rows: list[list[int]], pad_id: int) -> ModelInputs:
        rows, length = [row[: self.limit] for row in rows], 0
        longest = max(map(len, rows))
        if self.padding in (True, "longest") and self.truncation is None and longest > (self.max_length or longest):
            raise InputError(f"A row has {longest} tokens. With padding=True, max_length needs truncation=True.")
        if self.padding not in (False, "do_not_pad"):
            length = self.max_length if self.padding == "max_length" and self.max_length else longest
            length += -length % (self.pad_to_multiple_of or 1)

        def padded(row: list[int], filler: int) -> list[int]:
            more = [filler] * (length - len(row))
            return more + row if self.padding_side == "left" else row + more

        ids, mask = [padded(row, pad_id) for row in rows], [padded([1] * len(row), 0) for row in rows]
        inputs = {"input_ids": ids} | ({} if self.return_attention_mask is False else {"attention_mask": mask})
        if self.return_tensors is None:
            return ModelInputs(inputs)
        if len(lengths := sorted(set(map(len, ids)))) > 1:
            raise InputError(
                f"Rows of {lengths[0]} to {lengths[-1]} tokens make no tensor. Pass padding=True, or truncation=True."
            )
        return ModelInputs({name: torch.tensor(values).long() for name, values in inputs.items()})
