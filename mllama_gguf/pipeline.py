"""The public face of generation."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from diffusers import DiffusionPipeline

from mllama_gguf.dynamo import room_for_variants, without_cuda_graphs
from mllama_gguf.engine.engine import MAX_LENGTH, Engine
from mllama_gguf.engine.params import check_count, usable
from mllama_gguf.engine.progress import ProgressBar
from mllama_gguf.engine.request import Request
from mllama_gguf.engine.results import MllamaPipelineOutput, Stream
from mllama_gguf.errors import warn_once
from mllama_gguf.internals import network_of, repeated_blocks, uncompiled
from mllama_gguf.loaders import SourceLike, in_repository, one_snapshot, single_file
from mllama_gguf.loaders.gguf_adapter import read_gguf_adapter
from mllama_gguf.mllama import model_index
from mllama_gguf.mllama.checkpoint import load_checkpoint
from mllama_gguf.mllama.client import Client
from mllama_gguf.mllama.draft import DraftSource, check_draft, load_draft
from mllama_gguf.mllama.lora import load_adapter
from mllama_gguf.mllama.model import MllamaModel, checked_model, fill_model, parse_options
from mllama_gguf.mllama.pipeline_base import MovablePipeline
from mllama_gguf.mllama.pipeline_lora import LoraMixin
from mllama_gguf.mllama.processor import MllamaProcessor
from mllama_gguf.mllama.prompter import Images, check_max_tiles
from mllama_gguf.packing.offload import is_offloaded

_COMPILE_THE_MODEL = (
    "torch.compile cannot take the pipeline, which tokenizes, schedules and samples in Python. Compile its model: "
    "pipe.model = torch.compile(pipe.model, fullgraph=True), or call pipe.compile()."
)


class MllamaPipeline(LoraMixin, MovablePipeline):
    """Answers questions about images with Llama 3.2 Vision.

    Calls share a prefix cache and an image cache, and calls from several threads share decoding steps.
    """

    model_cpu_offload_seq = "model"

    def __init__(
        self,
        model: MllamaModel,
        processor: MllamaProcessor,
        max_length: int = MAX_LENGTH,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        """`defaults` are the sampling keywords and system message that were stored with the model."""
        super().__init__()
        check_count("max_length", max_length)
        self.register_modules(model=model, processor=processor)
        self.register_to_config(max_length=max_length, defaults=dict(defaults or {}))
        self.hf_device_map = getattr(model, "hf_device_map", None)  # diffusers refuses to move or offload over one.
        tokenizer: Any = processor and processor.prompter.tokenizer
        self._engine = Engine(model, tokenizer, max_length)
        self._connect()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()

    def _connect(self) -> None:
        """Give the engine the components as they stand, and let `model.generate` share it."""
        engine = self._engine
        engine.model, engine.max_length = self.model, self.config.max_length
        if self.processor is not None:
            engine.tokenizer = self.processor.prompter.tokenizer
        if isinstance(network := network_of(self.model), MllamaModel):
            network.share_engine(engine, self.config.defaults)

    @classmethod
    def from_single_file(
        cls,
        source: SourceLike,
        *,
        max_length: int = MAX_LENGTH,
        max_tiles: int | None = None,
        draft: DraftSource = None,
        subfolder: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a GGUF file, keeping its weights packed on a map of it.

        Args:
            source: In this order: the path of a file; "demo", the toy model in the package; "ollama:NAME[:TAG]";
                a URL on the Hub; "org/repo", "org/repo:Q4_K_M" or "org/repo/file.gguf".
            projector: The source of a two-file model's vision half, if it is not found beside the model.
                False loads the text half alone.
            layout: Overrides what is detected: "two-files", "ollama-0.7.0" or "ollama-0.7.1". Or, for one
                question each, "raw-gates" or "tanh-gates" and "plain-rows" or "interleaved-rows", with a comma.
            max_length: The most tokens that a prompt and its answer may have together.
            max_tiles: Shrink each image to fit so many tiles, which is quicker and shows the model less detail.
                The default is the model's own 4.
            draft: For speculative decoding, which is quicker and gives the same answers on the CPU kernels. The
                source of a smaller model with the same vocabulary; or "lookup", which drafts from the prompt, the
                answer so far and the schema; or False. The default is "lookup" wherever it cannot change an answer.
            device: By default a CUDA GPU that torch can run, or else the CPU, also on a Mac. A model too large
                for that GPU is then placed as by `device_map="auto"`, with a warning.
            device_map: In place of `device`. "auto" or "balanced" share the model evenly among the GPUs, and
                "sequential" fills them in turn; what does not fit is offloaded. Or a dict from the model's parts
                ("token_embd", "blk.0", "v", "" for the rest) to devices and "disk".
            max_memory: For a strategy, by default "auto": the bytes of weights on each device, as in `{0: "6GB"}`.
            dtype: The compute type, also spelled `torch_dtype`. By default bfloat16 on a CUDA GPU that has it,
                float16 on Volta and Turing, and otherwise float32.
            kernels: "auto" for the fastest that work here, which may round activations to 8 bits.
                "torch" for plain PyTorch operators only.
            vision_precision: "auto" may run the vision tower in 8 and 16 bits on the CPU kernels. "full" keeps
                the compute type throughout. `kernels="torch"` always means "full".
            disable_mmap: Read the file into memory instead of mapping it.
            revision, token, cache_dir, local_files_only, force_download: For the Hub, as in diffusers. Its other
                keywords are taken too, and one that cannot be honoured is a `ValueError`.

        Raises:
            GGUFError: The file is damaged, or is not a supported model.
            FileNotFoundError: The source names nothing. Other failures to get a file are `OSError`s too.
        """
        check_count("max_length", max_length)
        check_max_tiles(max_tiles)
        check_draft(draft)
        chosen = parse_options(options)
        checkpoint = load_checkpoint(single_file(source, subfolder), chosen.files, adapted=True)
        adapter = checkpoint.adapter and read_gguf_adapter(checkpoint.adapter)
        # Every check comes before the weights are read.
        model, processor = checked_model(MllamaModel, checkpoint), MllamaProcessor(checkpoint, max_tiles)
        drafter = load_draft(draft, checkpoint, chosen)
        model = fill_model(model, checkpoint, chosen).place(chosen, max_length, spread=True)
        if adapter:
            load_adapter(model, adapter, None, 1.0)
        pipe = cls(model, processor, max_length, checkpoint.defaults())
        pipe._engine.draft = drafter
        return pipe

    @classmethod
    @one_snapshot()
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: SourceLike,
        *,
        gguf_file: str | None = None,
        subfolder: str | None = None,
        max_length: int | None = None,
        max_tiles: int | None = None,
        draft: DraftSource = None,
        model: MllamaModel | None = None,
        processor: MllamaProcessor | None = None,
        **options: Any,
    ) -> Self:
        """Load from a Hub repository or a folder: `gguf_file`, or else a saved pipeline, or the usual quantization.

        A `model` or `processor` is used in place of the stored one. `max_length` is by default the saved one, or
        8192. The other keywords are those of `from_single_file`.
        """
        check_max_tiles(max_tiles)
        check_draft(draft)
        if max_tiles is not None and processor is not None:
            raise ValueError("Give max_tiles or a processor, which has its own, not both.")
        if "vision_precision" in options and model is not None:
            raise ValueError("Give vision_precision or a model, which has its own, not both.")
        chosen, repository = parse_options(options), pretrained_model_name_or_path
        saved = None if gguf_file else model_index.Index.find(repository, subfolder, chosen.files.hub)
        if saved:
            subfolder = posixpath.join(subfolder or "", model_index.MODEL_FOLDER)
        if max_length is None:
            max_length = saved.max_length if saved else MAX_LENGTH
        source = in_repository(repository, gguf_file, subfolder)
        if model is None:
            pipe = cls.from_single_file(source, max_length=max_length, max_tiles=max_tiles, draft=draft, **options)
        else:
            checkpoint = load_checkpoint(source, chosen.files)
            pipe = cls(model, MllamaProcessor(checkpoint, max_tiles), max_length, checkpoint.defaults())
            pipe._engine.draft = load_draft(draft, checkpoint, chosen)
        if processor is not None:
            pipe.processor = processor
        if saved:
            pipe.register_to_config(defaults=usable(saved.defaults))
            pipe._connect()
        return pipe

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Write a folder for `from_pretrained`: the weights as they stand, still packed, and the settings.

        A weight that was only cast to 16 bits keeps the file's bits. A failure leaves what the folder held. The
        device, dtype, kernels, draft and `max_tiles` are chosen anew on loading.

        Args:
            save_directory: The folder, which is made if need be. An earlier save in it is replaced.
            max_shard_size: Bytes, or a size such as "5GB", above which the weights are split. Default "20GB".
            push_to_hub, repo_id, private, token, commit_message, create_pr: As in diffusers.
        """
        if others := sorted(self.components.keys() - {"model", "processor"}):
            raise ValueError(f"Cannot save the components {others}. Save them by themselves.")
        model = network_of(self.model)
        texts = model_index.Index(self.config.max_length, self.config.defaults).texts(model)
        origin = model.origin and model.origin.with_keys(self.processor.prompter.keys, replacing="tokenizer.")
        with self._engine.step_lock.exclusive():
            model.save_gguf(origin, save_directory, options, subfolder=model_index.MODEL_FOLDER, texts=texts)

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        """As in diffusers, except that the shared model keeps its dtype unless another is given."""
        if "torch_dtype" not in kwargs:
            kwargs.setdefault("dtype", pipeline.dtype)
        pipe = super().from_pipe(pipeline, **kwargs)
        draft = pipeline._engine.draft if isinstance(pipeline, MllamaPipeline) else None  # noqa: SLF001
        if isinstance(draft, MllamaModel) and pipe.processor is not pipeline.processor:
            warn_once("The draft model is left out, since the other processor's vocabulary may not be its own.")
        else:
            pipe._engine.draft = draft  # noqa: SLF001
        return pipe

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model" and uncompiled(value) is not value:
            # Generating uses most of dynamo's default limit, which would leave none for `pipe.model(**inputs)`.
            value.forward = room_for_variants()(value.forward)
        if name == "model" and "_engine" in vars(self) and network_of(value) is not network_of(self.model):
            with self._engine.between_calls():
                self._engine.invalidate()  # It would keep the old model alive.
                super().__setattr__(name, value)
                self._connect()
        else:
            super().__setattr__(name, value)
            if name in ("model", "processor") and "_engine" in vars(self):
                self._connect()

    def compile(self, **options: Any) -> Self:
        """Compile each kind of repeated layer, which is far quicker than compiling the whole model.

        The work happens on first use. `options` go to `torch.compile`. On a GPU each decoding step is one CUDA graph
        in any `mode`, so the layers get no graphs of their own.
        """
        options, model = without_cuda_graphs({"fullgraph": True} | options), network_of(self.model)
        layers = [module for module in model.modules() if type(module).__name__ in repeated_blocks(model)]
        fit = [layer for layer in layers if not (options["fullgraph"] and is_offloaded(layer))]
        if len(fit) < len(layers):
            if not self.hf_device_map:
                raise ValueError(
                    "The layers have offloading hooks, which break graphs. Pass fullgraph=False, or stay eager."
                )
            warn_once(
                "The layers that device_map offloads or spreads have hooks, which break graphs, so they stay eager."
            )
        for layer in fit:
            layer.compile(**options)
        return self

    def reset(self) -> None:
        """Free the prefix cache and the image cache."""
        self._engine.reset()

    def __call__(
        self, prompt: str | Sequence[str] | None = None, image: Images | Sequence[Images] = None, **options: Any
    ) -> MllamaPipelineOutput:
        """Answer a prompt, a conversation, or a batch of either.

        A model's own defaults, from its file or from Ollama's store, replace those below: see `config.defaults`.
        A progress bar shows the time to the first token, and then counts tokens.
        `set_progress_bar_config(disable=True)` hides it.

        Args:
            prompt: A string, or a list of them for a batch.
            image: A path, bytes, PIL image, array or http(s) URL, or a list of them. "scan.pdf#page=2" is a page.
                For a batch, one image for all, or a list with such an entry, or None, for each prompt.
            messages: In place of `prompt`, a conversation in the transformers or OpenAI format, or a list of them.
            system: A system message to put first. "" is none.
            chat_template_kwargs: Variables for the file's chat template, such as Llama Guard's `categories`.
            continue_final_message: Go on from the last message, the assistant's. The result has only the new text.
            raw: Skip the chat template and honour special tokens in `prompt`. Otherwise text is only text.
            max_new_tokens: The longest answer. Default 512.
            temperature: 0 is greedy. Default 0.6.
            top_p: Default 0.9.
            top_k: Default None, for no limit.
            min_p: Default 0.
            repetition_penalty: Default 1, for none.
            presence_penalty: Taken off the logit of each token that the answer has. Default 0.
            frequency_penalty: Taken off once for each time that the answer has it. Default 0.
            logit_bias: From token ids to what is added to their logits.
            logits_processor: Callables from `(input_ids, scores)` to scores, as in transformers. They get one row
                at a time.
            logprobs: From 0 to 20. The result then has each token's log probability, and so many alternatives.
            stop: A string, or a list of them, that ends the answer and is left out of it.
            generator: A `torch.Generator`, or a list with one for each prompt.
            json_schema: A JSON schema, as a dict, text or a pydantic class, that each answer follows. `{}` allows any
                JSON. An answer that ends with "length" is incomplete.
            tools: Functions that the model may call, in OpenAI's shape or in Python. The result then has `tool_calls`.
                Beside an image they are left out, unless a call is required.
            tool_choice: "auto", "none", "required", `{"type": "function", "function": {"name": NAME}}` or OpenAI's
                `allowed_tools`. A call follows its schema if it is required, or if its function is "strict".
        """
        if torch.compiler.is_dynamo_compiling():
            _refuse_compiling()
        client = client_of(self)
        requests = client.prepare(prompt, image, options)
        with self.progress_bar(total=max(request.answer.limit for request in requests)) as bar:
            shown = ProgressBar(bar)
            requests[0].call.on_progress = shown.show
            waiting = set(requests)

            def on_token(request: Request) -> None:
                waiting.discard(request)
                if not waiting or len(request.answer.tokens) > 1:
                    shown.count(len(request.answer.tokens))

            result = client.complete(requests, on_token)
            bar.total = bar.n  # An answer that stops early is complete too.
        return result

    def stream(self, prompt: str | None = None, image: Images = None, **options: Any) -> Stream:
        """Answer one prompt piece by piece. The arguments are those of calling the pipeline."""
        client = client_of(self)
        requests = client.prepare(prompt, image, options)
        if len(requests) != 1:
            raise ValueError(f"stream() takes one prompt, got {len(requests)}. Call the pipeline for a batch.")
        return client.stream(*requests)


@torch.compiler.disable(reason=_COMPILE_THE_MODEL)
def _refuse_compiling() -> None:
    """Dynamo would hide an error in traced code, by running that code again uncompiled."""
    raise TypeError(_COMPILE_THE_MODEL)


def client_of(pipe: MllamaPipeline) -> Client:
    """The way to a pipeline's engine, for the package's applications."""
    pipe._connect()  # noqa: SLF001
    return Client(pipe._engine, pipe.config.defaults, pipe.processor.prompter)  # noqa: SLF001
