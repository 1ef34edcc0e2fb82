"""Offloading and `device_map`. Without a GPU the hooks still take the weights away, to the meta device or the disk."""

import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from accelerate import dispatch_model
from accelerate.utils import set_module_tensor_to_device
from diffusers.hooks import group_offloading
from diffusers.hooks.group_offloading import ModuleGroup

from mllama_gguf import MllamaModel, MllamaPipeline, load_text_encoder
from mllama_gguf.apps.cli import main
from mllama_gguf.apps.cli.arguments import make_parser
from mllama_gguf.internals import is_compiled
from mllama_gguf.packing.device_map import _fill
from mllama_gguf.packing.offload import device_of
from mllama_gguf.packing.options import LoadOptions
from support import llama, logits_of_each_step, noise_for, relative_error, tiny

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
EXACT = {"kernels": "torch", "dtype": torch.float32}
REQUESTS = [
    ("Text first", None),
    ("What is this?", noise_for(1, 2)),
    (["One", "two"], [None, noise_for(1, 1)]),
    ("Hi", None),
]


@pytest.fixture(scope="module")
def check(load):
    want = [logits_of_each_step(load(**EXACT), *request) for request in REQUESTS]

    def check(pipe):
        for request, expected in zip(REQUESTS, want, strict=True):
            assert relative_error(logits_of_each_step(pipe, *request).cpu(), expected) < 1e-4

    return check


def mapped(device_map, file=tiny.F16, **options):
    return MllamaPipeline.from_single_file(file, device_map=device_map, **EXACT | options)


def test_sequential_offload(load, check):
    pipe = load(**EXACT)
    pipe.enable_sequential_cpu_offload(device=DEVICE)
    check(pipe)
    assert all(weight.is_meta for weight in pipe.model.parameters())


def test_model_offload_gives_the_device_back_after_each_answer(load, check, monkeypatch):
    pipe, moves = load(**EXACT), []
    pipe.enable_model_cpu_offload(device=DEVICE)
    monkeypatch.setattr(
        MllamaModel, "to", lambda model, *args, to=MllamaModel.to: moves.append(args[0]) or to(model, *args)
    )
    check(pipe)
    list(pipe.stream("Hi", max_new_tokens=2))
    assert str(moves[-1]) == "cpu"
    assert pipe.device.type == "cpu"
    with pipe.stream("Hi", logit_bias={64: 100}) as stream:
        next(stream)
        moves.clear()
    assert list(map(str, moves)) == ["cpu"]

    pipe("What is this?", noise_for(1, 1), max_new_tokens=1)
    with mock.patch.object(MllamaModel, "encode_image", side_effect=AssertionError("The image was encoded again.")):
        pipe("And its colour?", noise_for(1, 1), max_new_tokens=1)


@pytest.mark.parametrize("blocks", [None, 1, 2, 3])
def test_group_offload(load, check, tmp_path, blocks):
    """Off to the disk, so that a layer that runs without its weights gets garbage."""
    pipe = load(**EXACT)
    how = {"offload_type": "block_level", "num_blocks_per_group": blocks} if blocks else {"offload_type": "leaf_level"}
    pipe.enable_group_offload(DEVICE, offload_to_disk_path=str(tmp_path), **how)
    check(pipe)
    with pytest.raises(ValueError, match="offloaded"):
        pipe.save_pretrained(tmp_path / "saved")


def test_which_ways_compile(load, tmp_path):
    torch.compiler.reset()
    whole, single, several = (load(**EXACT) for _ in range(3))
    want = logits_of_each_step(whole, "Hi", None)
    whole.enable_model_cpu_offload(device=DEVICE)
    for pipe, blocks in (single, 1), (several, 2):
        folder = str(tmp_path / str(blocks))
        pipe.enable_group_offload(
            DEVICE, offload_type="block_level", num_blocks_per_group=blocks, offload_to_disk_path=folder
        )
        with pytest.raises(ValueError, match="fullgraph=False"):
            pipe.compile()
        pipe.compile(backend="eager", fullgraph=False)
    for pipe in whole.compile(backend="eager"), single:
        assert relative_error(logits_of_each_step(pipe, "Hi", None).cpu(), want) < 1e-4
    with pytest.raises(ValueError, match="num_blocks_per_group=1"):
        several("Hi")


def test_group_offload_leaves_the_tower_alone_for_text(load, monkeypatch):
    pipe, fetched, onload = load(**EXACT), [], ModuleGroup.onload_
    pipe.enable_group_offload(DEVICE, offload_type="block_level", num_blocks_per_group=2)
    monkeypatch.setattr(ModuleGroup, "onload_", lambda group: fetched.extend(group.modules) or onload(group))
    pipe("Hi", max_new_tokens=2)
    assert set(fetched) >= set(pipe.model.blk)
    assert not set(fetched) & set(pipe.model.v.modules())


@pytest.mark.parametrize("kind", ["block_level", "leaf_level"])
def test_group_offload_with_streams(load, check, kind, monkeypatch):
    pipe, device = load(**EXACT), DEVICE
    if DEVICE.type == "cpu":  # diffusers' hooks, over a stream that does nothing. It takes none for a CPU.
        apply, device = group_offloading._apply_group_offloading, torch.device("meta")
        monkeypatch.setattr(
            group_offloading,
            "_apply_group_offloading",
            lambda model, config: apply(model, replace(config, onload_device=DEVICE)),
        )
        monkeypatch.setattr(group_offloading, "TorchDeviceBackend", mock.MagicMock())
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    pipe.enable_group_offload(device, offload_type=kind, num_blocks_per_group=1, use_stream=True)
    check(pipe)


@pytest.mark.parametrize(
    "device_map",
    [
        {"": DEVICE, "v": "disk", "blk.1": "disk", "blk.2": "cpu"},
        {"blk": "disk", "": DEVICE},
        {"token_embd": "disk", "output": "disk", "mm": "disk", "": "cpu"},
        "disk",
    ],
    ids=str,
)
def test_a_device_map(check, device_map, tmp_path):
    pipe = mapped(device_map, offload_folder=tmp_path)
    check(pipe)
    check(MllamaPipeline.from_pipe(pipe))
    assert not any(tmp_path.iterdir())
    assert "disk" in pipe.hf_device_map.values()
    for part, place in pipe.hf_device_map.items():
        away = place == "disk" or (place == "cpu" and pipe._execution_device.type != "cpu")
        assert all(weight.is_meta == away for weight in pipe.model.get_submodule(part).parameters())


def test_a_budget_keeps_the_text_layers_and_offloads_the_tower(load, check):
    whole = load().model
    text = sum(weight.nbytes for name, weight in whole.named_parameters() if not name.startswith("v."))
    place = 0 if DEVICE.type == "cuda" else "cpu"
    pipe = mapped("auto", max_memory={place: text})
    assert pipe.hf_device_map == dict.fromkeys(pipe.hf_device_map, place) | {"v": "disk"}
    check(pipe)
    with pytest.raises(ValueError, match="device mapping"):
        pipe.enable_model_cpu_offload(device=DEVICE)


def test_fetching_the_tower_does_not_empty_the_gpus_cache():
    pipe = mapped({"": DEVICE, "v": "disk"})
    given = pipe.processor(text="<|image|>", images=noise_for(1, 1)).to(DEVICE)
    spy = mock.patch("accelerate.hooks.set_module_tensor_to_device", side_effect=set_module_tensor_to_device)
    with spy as move, mock.patch.object(torch.cuda, "empty_cache") as empty_cache:
        assert pipe.model(**given).logits.isfinite().all()
    assert {call.args[2] for call in move.call_args_list} == {"meta"}  # For any GPU, that function empties it.
    empty_cache.assert_not_called()


@pytest.mark.parametrize("device_map", ["auto", "sequential", "cpu", {"": "cpu"}], ids=str)
def test_a_model_that_fits(check, device_map):
    pipe = mapped(device_map)
    check(pipe)
    assert pipe.to(torch.bfloat16).dtype == torch.bfloat16
    assert not any(weight.is_meta for weight in pipe.model.parameters())


def test_the_fast_kernels_on_offloaded_weights(load):
    pipe, request = mapped({"blk": "disk", "": "cpu"}, tiny.Q4_K_M, kernels="auto"), ("Hi", noise_for(1, 1))
    assert relative_error(logits_of_each_step(pipe, *request), logits_of_each_step(load(tiny.Q4_K_M), *request)) < 2e-2


def test_a_tied_matrix_and_the_text_encoder(tmp_path):
    file, ids = tmp_path / "tied.gguf", torch.tensor([[5, 6, 7]])
    want = llama.make(file, tie_word_embeddings=True)(ids, output_hidden_states=True)
    assert relative_error(mapped("disk", file).model(ids).logits, want.logits) < 2e-5
    encoder, _ = load_text_encoder(file, device_map={"blk.1": "disk", "": "cpu"})
    assert relative_error(encoder(ids).last_hidden_state, want.hidden_states[-1]) < 2e-5
    with pytest.raises(ValueError, match="share one matrix"):
        mapped({"output": "disk", "": "cpu"}, file)


def on_two_devices(pipe, *parts):
    """The meta device stands for a second GPU."""
    dispatch_model(
        pipe.model,
        dict.fromkeys(pipe.model.partition(torch.float32, 1).sizes(pipe.model), "cpu") | dict.fromkeys(parts, "meta"),
        "cpu",
    )


def test_a_tower_on_another_gpu_is_indexed_there(pipe):
    class OneDevice(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
                assert all(index.device == args[0].device for index in args[1] if isinstance(index, torch.Tensor))
            return function(*args, **kwargs or {})

    on_two_devices(pipe, "v", "mm", *(f"blk.{index}" for index in pipe.model.text_config.cross_layers))
    given = pipe.processor(text="<|image|>", images=noise_for(1, 1))
    with OneDevice():
        images = [given[name] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")]
        kv, *_ = pipe.model.image_kv(pipe.model.image_features(*images, torch.arange(3))[0])
    assert (kv.keys.is_meta, kv.keys.shape[2]) == (True, 3)


def test_the_cache_lies_with_its_layer(pipe):
    on_two_devices(pipe, "blk.0")
    assert [device_of(layer, None).type for layer in pipe.model.blk[:2]] == ["meta", "cpu"]
    layout = pipe.model.text_layout(torch.device("cpu"))
    assert [layer.keys.device.type for layer in layout[:2]] == ["meta", "cpu"]


def test_plans_for_several_gpus():
    parts = {f"blk.{index}": 10 for index in range(8)} | {"v": 15}

    def loads(budgets, evenly):
        plan = _fill(parts, budgets, evenly=evenly)
        return {place: sum(parts[part] for part in plan if plan[part] == place) for place in plan.values()}

    assert loads({0: 100, 1: 100, "cpu": 500}, evenly=False) == {0: 95}
    assert loads({0: 100, 1: 100, "cpu": 500}, evenly=True) == {0: 60, 1: 35}
    assert loads({0: 35, 1: 25, "cpu": 30}, evenly=True) == {0: 30, 1: 20, "cpu": 30, "disk": 15}
    assert loads({0: -5, "cpu": 500}, evenly=True) == {"cpu": 95}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "fastest"}, "device_map takes one of"),
        ({"device_map": {"blk": "cpu"}}, "no device to 'token_embd'"),
        ({"device_map": {"": "cpu", "blk.0.attn_q": "disk"}}, "names 'blk.0.attn_q'.*blk.N"),
        ({"device_map": {"": "cpu", "v": 99}}, "no device cuda:99"),
        ({"device_map": "auto", "max_memory": "6GB"}, "max_memory is a dict"),
        ({"device_map": "auto", "device": "cpu"}, "not both"),
        ({"device_map": "cpu", "max_memory": {"cpu": "1GB"}}, "max_memory needs a device_map"),
        ({"device": "cpu", "max_memory": {"cpu": "1GB"}}, "device or max_memory, not both"),
        ({"max_memory": {99: "1GB"}}, "no device cuda:99"),
        ({"device": "gpu"}, "device must be one of.*got 'gpu'"),
        ({"device_map": "auto", "max_memory": {"cpu": "lots"}}, "lots"),
    ],
)
def test_a_bad_map_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        MllamaPipeline.from_single_file(tiny.F16, **options)


def test_the_command_line_takes_a_map(capsys):
    assert main(["generate", "demo", "--prompt", "Hi", "--max-new-tokens", "2", "--device-map", "auto"]) == 0
    assert main(["generate", "demo", "--prompt", "Hi", "--device-map", "nowhere"]) == 1
    assert "device_map takes one of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("6GB", {None: "6GB"}),
        ("5.5 gib", {None: "5.5GiB"}),
        ("0=6G, cuda:1=900mb,CPU:30GB", {0: "6GB", 1: "900MB", "cpu": "30GB"}),
        *((text, None) for text in ["6", "", "lots", "-1GB", "6GB,1=5GB", "0=6GB,0=5GB", "gpu=6GB", "5,5GB"]),
    ],
)
def test_max_memory_as_people_type_it(text, sizes, capsys):
    arguments = ["inspect", "demo", f"--max-memory={text}"]
    if sizes:
        assert make_parser().parse_args(arguments).max_memory == sizes
    else:
        with pytest.raises(SystemExit):
            make_parser().parse_args(arguments)
        assert "must be a size such as 6GB" in capsys.readouterr().err


def test_the_command_line_takes_a_device_a_dtype_and_a_budget(capsys, monkeypatch):
    pipes, real = [], MllamaPipeline.from_single_file
    monkeypatch.setattr(MllamaPipeline, "from_single_file", lambda *a, **k: pipes.append(real(*a, **k)) or pipes[-1])
    command = ["generate", "demo", "--prompt", "Hi", "--max-new-tokens", "2"]
    assert main([*command, "--device", "cpu", "--dtype", "bfloat16"]) == 0
    assert main([*command, "--device", "cpu", "--max-memory", "0.5MB"]) == 0
    assert (pipes[0].device.type, pipes[0].dtype, pipes[1].hf_device_map["v"]) == ("cpu", torch.bfloat16, "disk")
    assert "meta device" not in capsys.readouterr().err
    for device, message in ("auto", "--device-map auto"), ("meta", "cannot run on meta"), ("99", "99"):
        assert main([*command, "--device", device]) == 1
        assert message in capsys.readouterr().err


@pytest.fixture
def spread(load, monkeypatch):
    """A pipeline whose tower was offloaded though nobody asked."""
    text = sum(weight.nbytes for name, weight in load().model.named_parameters() if not name.startswith("v."))
    budget = {0 if DEVICE.type == "cuda" else "cpu": text}
    pipe = mapped(None, max_memory=budget)
    pipe.model.is_spread_by_default = True
    monkeypatch.setattr(LoadOptions, "parse", partial(LoadOptions.parse, max_memory=budget))
    return pipe


def test_a_model_that_is_spread_by_default_can_be_sent_to_its_gpu_and_cast(spread, check):
    check(spread.to(DEVICE.type).to(device=DEVICE, dtype=torch.float32))
    assert spread.hf_device_map["v"] == "disk"
    assert spread.to(torch.bfloat16).dtype == torch.bfloat16
    assert spread("Hi", noise_for(1, 1), max_new_tokens=2).stats["new_tokens"] == 2
    assert spread.hf_device_map


@pytest.mark.parametrize("way", ["model_cpu", "sequential_cpu", "group"])
def test_a_model_that_is_spread_by_default_can_be_offloaded(spread, check, way):
    options = {"onload_device": DEVICE, "offload_type": "leaf_level"} if way == "group" else {"device": DEVICE}
    getattr(spread, f"enable_{way}_offload")(**options)
    check(spread)
    assert not spread.hf_device_map


def test_a_model_that_is_spread_by_default_compiles_what_it_can(spread, check):
    with pytest.warns(UserWarning, match="stay eager"):
        spread.compile(backend="eager")
    assert (is_compiled(spread.model.blk[0]), is_compiled(spread.model.v.blk[0])) == (True, False)
    spread.model = torch.compile(spread.model, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="does not run compiled whole"):
        assert spread("Hi", max_new_tokens=1).texts


@pytest.mark.parametrize("part", ["v.blk.0", "blk.1.ffn_up", "output"])
@pytest.mark.parametrize("streamed", [False, True])
def test_running_out_of_memory_gives_advice_frees_and_leaves_the_pipeline_usable(load, check, part, streamed):
    pipe, held = load(**EXACT), []

    def fail(_, args):
        held.append(weakref.ref(args[0]))
        torch.empty(1 << 60, dtype=torch.uint8)

    check(pipe)
    held.append(weakref.ref(pipe._engine.worker.kv_cache.pool.layers[0].keys))
    with (
        pipe.model.get_submodule(part).register_forward_pre_hook(fail),
        pytest.raises(torch.OutOfMemoryError) as caught,
    ):
        list(pipe.stream("Hi", noise_for(2, 2))) if streamed else pipe("Hi", noise_for(2, 2))
    assert "device_map='auto'" in str(caught.value)
    assert [ref() for ref in held] == [None] * 3  # Though the error is still alive. It was tried twice.
    check(pipe)


def test_running_out_of_memory_while_loading(load, monkeypatch):
    def to(model, target):
        if isinstance(target, torch.device):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(MllamaModel, "to", to)
    with pytest.raises(torch.OutOfMemoryError, match=r"do not fit on cpu.*device_map='auto'"):
        load()
