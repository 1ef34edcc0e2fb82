"""Captions every image and page under a folder, and can be run again to go on."""

from mllama_gguf.apps.captioning import cluster
from mllama_gguf.apps.captioning.appended_files import AppendedFiles
from mllama_gguf.apps.captioning.captioner import Captioner, Task
from mllama_gguf.apps.captioning.json_lines import JsonLines
from mllama_gguf.apps.captioning.run import Run
from mllama_gguf.apps.captioning.text_files import TextFiles

__all__ = ["AppendedFiles", "Captioner", "JsonLines", "Run", "Task", "TextFiles", "cluster"]
