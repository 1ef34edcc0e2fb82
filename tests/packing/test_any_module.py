"""The core on a model that it has never heard of."""

import pytest
import torch
from gguf import GGMLQuantizationType
from torch import nn

from mllama_gguf.loaders import FileOptions, StoredTensor, open_model
from mllama_gguf.loaders.adapter import Update
from mllama_gguf.packing import lora
from mllama_gguf.packing.device_map import Partition
from mllama_gguf.packing.options import LoadOptions
from mllama_gguf.packing.save import Origin, SaveOptions, save
from mllama_gguf.packing.state_dict import fill, key_errors
from mllama_gguf.quant import QuantEmbedding, QuantLinear, dequantize, quantize

Q8_0 = GGMLQuantizationType.Q8_0
IDS = torch.tensor([[1, 5, 9]])


class Net(nn.Sequential):
    dtype = torch.float32

    def __init__(self):
        super().__init__(nn.Embedding(16, 32), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 16, bias=False))
        self[3].weight = self[0].weight


def filled(tensors):
    with torch.device("meta"):
        model = Net()
    assert not list(key_errors(model, tensors))
    fill(model, tensors, "torch")
    return model


@pytest.fixture
def made():
    """A dense model whose matrices Q8_0 holds exactly, and its tensors as a file has them."""
    dense, tensors = Net().requires_grad_(False), {}
    for name, weight in dense.named_parameters():
        if weight.ndim == 1:
            tensors[name] = StoredTensor.computed(weight.detach, tuple(weight.shape))
        else:
            weight.copy_(dequantize(packed := quantize(weight, Q8_0), Q8_0))
            tensors[name] = StoredTensor(packed.flatten, Q8_0, tuple(weight.shape))
    return dense, tensors


def test_it_is_filled_saved_and_placed(made, tmp_path):
    dense, tensors = made
    model = filled(tensors)
    assert list(map(type, model)) == [QuantEmbedding, QuantLinear, nn.LayerNorm, QuantLinear]
    assert model[3].weight is model[0].weight
    torch.testing.assert_close(model(IDS), dense(IDS))

    save(
        model, Origin({"general.architecture": "net"}), tmp_path, SaveOptions(), check=lambda file: filled(file.tensors)
    )
    again = filled(open_model(*tmp_path.iterdir(), FileOptions()).tensors)
    partition = Partition(["0", "1", "2", "3"], (), 0, 0, torch.float32, 0)
    LoadOptions.parse(device_map={"1": "disk", "": "cpu"}, kernels="torch").place(again, partition)
    assert again[1].weight.is_meta
    assert torch.equal(again(IDS), model(IDS))


def test_each_fault_of_the_keys_is_named(made):
    dense, tensors = made
    tensors |= {"2.bias": tensors["1.weight"], "extra": tensors.pop("1.bias")}
    assert dict(key_errors(dense, tensors)) == {
        "1.bias": "is missing",
        "2.bias": "has the shape (32, 32), but the configuration implies (32,)",
        "extra": "has no place in the model",
    }


def test_it_is_adapted_and_restored(made):
    (dense, tensors), update = made, Update(torch.randn(32, 2), torch.randn(2, 32), 0.5)
    model = filled(tensors)
    before = model(IDS)
    lora.add(model, {"1": update}, None, scale=0.2)
    dense[1].weight += 0.1 * update.up @ update.down
    torch.testing.assert_close(model(IDS), dense(IDS))
    lora.remove_all(model)
    assert torch.equal(model(IDS), before)
