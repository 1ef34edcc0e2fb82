import shutil

import pytest
import torch

from mllama_gguf import GGUFError
from support import logits, tiny
from support.files import rewrite, text_half
from support.system import links_to


def split(folder, half=rewrite, tensors=50, **options):
    folder.mkdir(exist_ok=True)
    half(tiny.F16, folder / "tiny.gguf", split_max_tensors=tensors, **options)
    return sorted(folder.glob("tiny-0*"))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_opens_the_whole(load, tmp_path, tiny_logits, small_first_shard):
    shards = split(tmp_path, small_first_shard=small_first_shard)
    assert len(shards) > 2
    for shard in shards[0], shards[-1], *links_to(shards[1].name, tmp_path / "link.gguf"):
        assert torch.equal(logits(load(shard)), tiny_logits)


def test_a_split_text_file_finds_its_projector(load, tmp_path, tiny_logits, halves):
    shutil.copy(halves[1], tmp_path)
    assert torch.equal(logits(load(split(tmp_path, text_half, 20)[0])), tiny_logits)


def test_a_merged_file(load, tmp_path, tiny_logits):
    path = rewrite(tiny.F16, tmp_path / "m", {"split.no": 0, "split.count": 0, "split.tensors.count": 9})
    assert torch.equal(logits(load(path)), tiny_logits)


def test_faults_name_the_shard(load, tmp_path):
    first, second, third = split(tmp_path)
    with pytest.raises(GGUFError, match=r"renamed.gguf: .*NAME-00001-of-00003"):
        load(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.write_bytes(third.read_bytes()[:-50])
    with pytest.raises(GGUFError, match=f"{third.name}: .*cut short"):
        load(first)
    third.unlink()
    with pytest.raises(GGUFError, match=f"{third.name} is missing"):
        load(first)
    shutil.copy(second, third)
    with pytest.raises(GGUFError, match=f"{third.name}: this is not shard 3"):
        load(first)
    shutil.copy(split(tmp_path / "other", tensors=45)[2], third)
    with pytest.raises(GGUFError, match=f"{third.name}: this is not shard 3"):
        load(first)


def test_a_count_cannot_send_it_through_many_files(load, tmp_path):
    with pytest.raises(GGUFError, match=r"split\.count is 99999"):
        load(rewrite(tiny.F16, tmp_path / "m-00001-of-99999.gguf", {"split.count": 99999}))
