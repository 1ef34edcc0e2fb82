"""Captions every image and page under a folder, and can be run again to go on."""

from mllama_gguf.captioning import cluster
from mllama_gguf.captioning.appending import AppendedFiles
from mllama_gguf.captioning.captioner import Captioner, Task
from mllama_gguf.captioning.json_lines import JsonLines
from mllama_gguf.captioning.run import Run
from mllama_gguf.captioning.text_files import TextFiles

__all__ = ["AppendedFiles", "Captioner", "JsonLines", "Run", "Task", "TextFiles", "cluster"]
