import pytest

from mllama_gguf.apps.cli import main
from support.scenes import QUESTION, scene


@pytest.fixture
def folder(tmp_path):
    images = {"a.png": "red circle", "b.v2.JPG": "blue square", "deep/er/ç d.png": "green triangle"}
    for name, shown in (images | {".hidden/x.png": "red square", "._a.png": "red square"}).items():
        (path := tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(scene(shown))
    return tmp_path / "set"


@pytest.fixture
def caption(folder, capsys):
    """Runs the command on `folder`, checks its exit status, and returns all that it printed."""

    def run(*flags, status=0, source="demo", prompt=QUESTION, images=folder):
        asked = ["--prompt", prompt] if prompt else []
        got = main(["caption", *map(str, [source, images, *asked, *flags])])
        printed = "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run
