"""One HTML page of thumbnails and captions, which needs no other file and runs no script."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from mllama_gguf.apps.captioning.outcome import Outcome
from mllama_gguf.apps.captioning.text_files import check_writable
from mllama_gguf.errors import LimitError
from mllama_gguf.loaders.atomic import replacing, sweep
from mllama_gguf.paths import real_path
from mllama_gguf.processing.images import open_upright

MAX_IMAGES = 50_000

_THUMBNAIL = 256  # Pixels on its longer side.
_MARK = '<!doctype html>\n<meta name="generator" content="mllama-gguf caption report'
_HEAD = f"""{_MARK} 1">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root {{ color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif; overflow-wrap: anywhere }}
body {{ margin: 1.5rem }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(260px, 1fr)); gap: 1rem }}
figure {{ margin: 0; border: 1px solid #8886; border-radius: 6px; content-visibility: auto;
  contain-intrinsic-size: auto 300px }}
img {{ display: block; width: 100%; height: 200px; object-fit: scale-down; background: #8882 }}
figcaption {{ padding: .6rem .75rem }}
figcaption p {{ margin: .3rem 0 0; max-height: 20em; overflow: auto; white-space: pre-wrap }}
.trouble {{ color: light-dark(#b3261e, #ff8a80) }}
</style>
"""


def check_report(path: Path, images: int) -> None:
    """An earlier report may be replaced unasked, since it holds nothing of its own."""
    if images > MAX_IMAGES:
        raise LimitError(f"A report shows at most {MAX_IMAGES:,} images, and the folder has {images:,}.")
    check_writable(real_path(path).parent)
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(_MARK)) != _MARK.encode():
                raise FileExistsError(f"{path} exists and is not a report. Name another file.")


def write_report(
    path: Path, folder: Path, summary: str, failures: Iterable[Outcome], captions: Iterable[Outcome]
) -> None:
    sweep(path.parent)
    with replacing(path) as file:

        def write(text: str) -> None:
            file.write(text.encode(errors="replace"))

        title = html.escape(f"Captions of {folder.name}")
        write(f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n<p>{html.escape(summary)}</p>\n<ul class=trouble>\n")
        for failure in failures:
            write(f"<li><b>{html.escape(failure.name)}</b>: {html.escape(failure.error or '')}</li>\n")
        write("</ul>\n<main>\n")
        for caption in captions:
            write(_figure(folder, caption))
        write("</main>\n")


def _figure(folder: Path, caption: Outcome) -> str:
    notes = ["The caption was cut off at the limit of tokens."] * (caption.finish_reason == "length")
    try:
        image = f'<img loading="lazy" alt="" src="data:image/jpeg;base64,{_thumbnail(folder / caption.name)}">'
    except (ValueError, OSError, MemoryError):
        image, notes = "", [*notes, "The image cannot be read."]
    text = f'<b>{html.escape(caption.name)}</b><p dir="auto">{html.escape(caption.text)}</p>'
    troubles = "".join(f"<p class=trouble>{note}</p>" for note in notes)
    return f"<figure>{image}<figcaption>{text}{troubles}</figcaption></figure>\n"


def _thumbnail(path: Path) -> str:
    with open_upright(path, [(_THUMBNAIL, _THUMBNAIL)]) as image:
        scale = min(_THUMBNAIL / max(image.size), 1)
        width, height = (max(round(side * scale), 1) for side in image.size)
        image.resize((width, height), Image.Resampling.BICUBIC).save(
            data := io.BytesIO(), "JPEG", quality=70, comment=b""
        )
    return base64.b64encode(data.getvalue()).decode()
