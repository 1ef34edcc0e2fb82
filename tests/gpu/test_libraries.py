"""diffusers' and transformers' models on a real GPU, against their dense twins. The interpreter would take hours."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from mllama_gguf import load_model, load_transformer
from support import loose_files, relative_error, vision_models
from support.families import FAMILIES
from support.transformer_files import config_of, dense, write_model

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.filterwarnings("error:mllama_gguf's Triton"),
]


@pytest.fixture(autouse=True)
def exact_floats(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", FAMILIES)
def test_each_diffusion_family(name, tmp_path):
    reference = dense(name)
    file = write_model(tmp_path / "model.gguf", reference.state_dict())
    model = load_transformer(file, config=config_of(name), device="cuda", dtype=torch.float32)
    inputs = tree_map_only(torch.Tensor, torch.Tensor.cuda, FAMILIES[name].inputs())
    got, want = (torch.utils._pytree.tree_leaves(each(**inputs))[0] for each in (model, reference.cuda()))
    assert relative_error(got, want) < 1e-4


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("name", ["z-image", "klein", "qwen-edit", "wan2.2"])
def test_a_pipeline_draws_what_its_dense_twin_draws(name, offloaded, tmp_path, monkeypatch):
    loose_files.fit_pipelines(monkeypatch.setattr)
    files = loose_files.make(name, tmp_path)
    pipe = files.load(device="cpu" if offloaded else "cuda", dtype=torch.float32, kernels="auto")
    if offloaded:
        pipe.enable_model_cpu_offload()
    want = files.draw(files.twin.to("cuda"))
    for _ in range(2):
        torch.testing.assert_close(files.draw(pipe), want, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", vision_models.FAMILIES)
def test_load_model(family):
    pytest.importorskip("transformers", minversion="5.27")
    model, processor = load_model(vision_models.files(family)[0], dtype=torch.float32, precision="full")
    messages, reference = vision_models.chat(*vision_models.IMAGES), vision_models.oracle(family).cuda()
    inputs = processor.apply_chat_template(messages, **vision_models.CHAT).to(model.device)
    assert relative_error(model(**inputs).logits, reference(**inputs).logits) < 1e-4
    greedy = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": None}
    assert torch.equal(model.generate(**inputs, **greedy), reference.generate(**inputs, **greedy))
