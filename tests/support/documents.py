"""PDFs and TIFFs whose pages the demo model knows."""

import io
import re

from PIL import Image

from mllama_gguf.processing.images import open_upright
from support.scenes import scene

SHAPES = ["red circle", "blue square", "green triangle"]
ANSWERS = [f"A {shape}." for shape in SHAPES]


def open_image(image):
    """All its pixels, upright and in RGB. A page of a PDF is drawn to fit four of the 11B's tiles."""
    with open_upright(image, [(1120, 1120)]) as upright:
        return upright.whole()


def write_document(path, shapes=SHAPES, **options):
    first, *rest = (Image.open(io.BytesIO(scene(shape))) for shape in shapes)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def zeroed(data, start):
    """As a disk that lost a sector leaves it."""
    return data[:start] + bytes(512) + data[start + 512 :]


def pdf_stream(data, keys=b""):
    return b"<< /Length %d %s >>\nstream\n%s\nendstream" % (len(data), keys, data)


def drawn_pdf(width, height, content=b"1 0 0 rg 0 0 100 100 re f", page_keys=b"", trailer=b"", root=b"", more=()):
    """One page of vectors, in points. PDFium finds the objects without their table. `more` count from 5."""
    objects = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % root,
        b"<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 %d %d] /Contents 4 0 R %s >>" % (width, height, page_keys),
        pdf_stream(content),
        *more,
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % each for each in enumerate(objects, start=1))
    return b"%%PDF-1.4\n%strailer\n<< /Root 1 0 R %s >>\n%%%%EOF\n" % (body, trailer)


# No password, not even the empty one, gives these digests.
LOCKED = drawn_pdf(
    100,
    100,
    trailer=b"/ID [<00> <00>] /Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>"
    % (b"1" * 64, b"2" * 64),
)


def with_xref(data):
    """A `drawn_pdf` with the table of its objects, as real files have."""
    body, _, trailer = data.partition(b"trailer\n")
    starts = [match.start() for match in re.finditer(rb"(?m)^\d+ 0 obj$", body)]
    table = b"xref\n1 %d\n%s" % (len(starts), b"".join(b"%010d 00000 n \n" % start for start in starts))
    trailer = trailer.replace(b"<<", b"<< /Size %d" % (len(starts) + 1), 1)
    return body + table + b"trailer\n" + trailer.replace(b"%%EOF", b"startxref\n%d\n%%%%EOF" % len(body))
