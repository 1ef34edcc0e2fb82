"""Encodes each image once, and lays out the keys that a step attends to."""

import torch
from torch import Tensor

from mllama_gguf.generation.space import Space, upload
from mllama_gguf.model import ImageMemory, KeyValues, MllamaModel
from mllama_gguf.model.compiling import varying
from mllama_gguf.model.offloading import device_of
from mllama_gguf.processing import Prompt
from mllama_gguf.processing.tiling import TiledImage, image_inputs


class ImageStore:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._encoded: dict[bytes, list[KeyValues]] = {}

    def clear(self) -> None:
        self._encoded = {}

    def keep_for(self, prompts: list[Prompt], starts: list[int]) -> None:
        """Free the images that no prompt sees from its start on. Prompts without any leave the last ones be."""
        wanted = {
            image.digest
            for prompt, start in zip(prompts, starts, strict=True)
            for image, span in zip(prompt.images, prompt.spans, strict=True)
            if span.stop > start
        }
        if wanted:
            self._encoded = {digest: layers for digest, layers in self._encoded.items() if digest in wanted}

    def memory(self, model: MllamaModel, rows: list[tuple[Prompt, range]], space: Space) -> ImageMemory | None:
        """What each row's prompt sees at a range of positions, or None if no row sees an image.

        Images out of sight are left out, so a long chat pays only for its latest.
        """
        encoded: list[list[list[KeyValues]]] = []  # By row, image and layer.
        masks: list[list[Tensor]] = []  # By row and image, each [slots, S].
        for prompt, positions in rows:
            encoded.append([])
            masks.append([])
            for image, span in zip(prompt.images, prompt.spans, strict=True):
                if span.start < positions.stop and positions.start < span.stop:
                    encoded[-1].append(layers := self._encode(model, image, space))
                    sees = upload(torch.tensor([position in span for position in positions]), self._device)
                    masks[-1].append(sees.expand(1, layers[0].keys.shape[2], -1))
        if not any(encoded):
            return None

        if len(rows[0][1]) > 1:
            space = Space()  # Only a step of one token is replayed.

        def gather(layer: int, part: int) -> Tensor:
            pieces = [[image[layer][part][0] for image in images] for images in encoded]
            return space.static(varying(_side_by_side(pieces, space, ("image", layer, part)), 0, 2))

        layers = [KeyValues(gather(i, 0), gather(i, 1)) for i in range(len(model.text_config.cross_layers))]
        visible = _side_by_side(masks, Space(), None)[:, 0].mT.clone(memory_format=torch.contiguous_format)
        return ImageMemory(layers, varying(space.hold("visible", visible, self._device), 0, 1, 2))

    def _encode(self, model: MllamaModel, image: TiledImage, space: Space) -> list[KeyValues]:
        if image.digest not in self._encoded:
            config = model._tower.config
            inputs = {name: tensor.to(self._device) for name, tensor in image_inputs([[image]], config).items()}
            varying(inputs["pixel_values"], 2)
            varying(inputs["aspect_ratio_mask"], 2)
            real = torch.arange(len(image.tiles) * config.tile_tokens, device=self._device)
            memories = model(**inputs, positions=varying(real, 0)).image_layers
            self._encoded[image.digest] = [
                KeyValues(*(space.keep(tensor, device_of(layer, self._device)) for tensor in memory))
                for layer, memory in zip(model._cross_layers, memories, strict=True)
            ]
        return self._encoded[image.digest]


def _side_by_side(rows: list[list[Tensor]], space: Space, name: object) -> Tensor:
    """Pieces `[a, slots, b]` joined along their slots and padded with zeros, as `[rows, a, most slots, b]`."""
    first = next(piece for pieces in rows for piece in pieces)
    if len(rows) == len(rows[0]) == 1 and not space.fixed:
        return first[None].detach()
    slots = max(sum(piece.shape[1] for piece in pieces) for pieces in rows)
    joined = space.zeros(name, (len(rows), first.shape[0], slots, first.shape[2]), first.dtype, first.device)
    for row, pieces in zip(joined, rows, strict=True):
        start = 0
        for piece in pieces:
            row[:, start : start + piece.shape[1]] = piece
            start += piece.shape[1]
    return joined
