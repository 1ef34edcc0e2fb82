"""Importing the package changes nothing outside it, and peft's hook comes with the first MLlama."""

import subprocess
import sys

SCRIPT = """
import ast, copy, gc, importlib, importlib.util, logging, os, pathlib, signal, sys, warnings

root = pathlib.Path(importlib.util.find_spec("mllama_gguf").origin).parent
files = [path for path in root.rglob("*.py") if not {"__main__", "cluster", "iree", "lowering"} & {path.stem}]
for path in files:  # What the libraries do when they are imported is their own affair.
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and "mllama_gguf" not in (line := ast.unparse(node)):
            exec(line, {})

import diffusers, torch, transformers
from PIL import Image
from torch.nn.modules import module


def state():
    classes = torch.nn.Module, torch.Tensor, diffusers.ModelMixin, transformers.PreTrainedModel
    return {
        "torch's hooks": {name: len(each) for name, each in vars(module).items() if name.endswith("_hooks")},
        "classes": [dict(vars(each)) for each in (*classes, Image)],
        "dynamo": torch._dynamo.config.get_config_copy(),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cuda.cudnn_sdp_enabled()),
        "process": (dict(os.environ), sys.meta_path[:], sys.path[:], signal.getsignal(signal.SIGINT), len(forks)),
        "warnings": (warnings.filters[:], warnings.showwarning, logging.root.handlers[:]),
    }


forks = []
os.register_at_fork = lambda **handlers: forks.append(handlers)
before = state()
for path in files:
    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"))
print([name for name, now in state().items() if now != before[name]])

from mllama_gguf import MllamaModel

hooks = module._global_module_registration_hooks
model = MllamaModel.from_single_file("demo", device="cpu")
print(len(hooks))
twin = copy.deepcopy(model)
del model, twin
gc.collect()
print(len(hooks))
"""


def test_importing_every_module_changes_nothing_outside_the_package():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.stdout.splitlines() == ["[]", "1", "1"], run.stderr
