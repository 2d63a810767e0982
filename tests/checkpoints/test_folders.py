"""What a save may touch in its folder, and what it leaves there."""

import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from fx_quant import Config, compress, load, save
from fx_quant.cli import main
from tests.checkpoints.support import listing, on_meta
from tests.support import mlp, save_tiny_lm, tiny_lm

LAYOUTS = {"native": "fx_quant", "compressed-tensors": "model"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "weights",
    [
        "pytorch_model.bin",
        "pytorch_model-00001-of-00002.bin",
        "model-00001-of-00002.safetensors",
        "model.safetensors",
        "fx_quant.safetensors",
        "diffusion_pytorch_model.fp16.safetensors",
        "tf_model.h5",
        "flax_model.msgpack",
        "consolidated.00.pth",
        "llama-Q4_K_M.gguf",
        "of_a_format.yet_to_come",
    ],
)
def test_a_folder_that_holds_another_model_is_refused_untouched(tmp_path, layout, weights):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / weights).write_bytes(safetensors.torch.save({"theirs": torch.ones(2)}))
    before = listing(tmp_path)
    with pytest.raises(FileExistsError, match=f"{weights} was not written by fx_quant"):
        save(compress(tiny_lm()), tmp_path, layout)
    assert listing(tmp_path) == before


def test_the_command_refuses_such_a_folder_too(tmp_path, capsys):
    source, other = save_tiny_lm(tmp_path / "source"), tmp_path / "other"
    tiny_lm("gpt2").config.save_pretrained(other)
    torch.save({}, other / "pytorch_model.bin")
    before = listing(other)
    assert main(["compress", str(source), "--out", str(other), "--device", "cpu"]) == 1
    assert "pytorch_model.bin" in capsys.readouterr().err and listing(other) == before


def test_files_that_are_no_model_do_not_stand_in_the_way(tmp_path):
    model = compress(tiny_lm())
    model.config.save_pretrained(tmp_path)
    Config(means={"weight": torch.ones(4)}).save(tmp_path / "model.toml")
    for names in (["tokenizer.model", "README.md"], ["optimizer.pt", "training_args.bin", "x.safetensors"]):
        for name in names:
            (tmp_path / name).write_text("mine")
        save(model, tmp_path)
        assert all((tmp_path / name).read_text() == "mine" for name in names)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_what_a_save_wrote_is_deleted_whatever_its_index_names(tmp_path, layout):
    model, index = compress(mlp()), tmp_path / f"{LAYOUTS[layout]}.safetensors.index.json"
    save(model, tmp_path, layout, shard_bytes=2000)
    shard = next(tmp_path.glob("*.safetensors"))
    mine = {"notes.txt": b"mine", "backup.safetensors": shard.read_bytes(), f".notes.txt.{'0' * 32}": b""}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    index.write_text(json.dumps({"weight_map": {name: name for name in (*mine, shard.name)}}))
    save(model, tmp_path, layout)
    assert mine.items() <= listing(tmp_path).items()
    assert listing(tmp_path).keys() - {*mine, "config.json"} == {f"{LAYOUTS[layout]}.safetensors"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("renames", [0, 2])
def test_the_next_save_removes_what_a_killed_one_left(tmp_path, monkeypatch, layout, renames):
    model, folder, killed = compress(tiny_lm()), tmp_path / "live", tmp_path / "killed"
    replace, done = Path.replace, []

    def replace_or_die(draft, path):
        if len(done) == renames:
            folder.rename(killed)  # Out of reach of any cleaning up, as after SIGKILL.
        done.append(path)
        return replace(draft, path)

    with monkeypatch.context() as patches, pytest.raises(FileNotFoundError):
        patches.setattr(Path, "replace", replace_or_die)
        save(model, folder, layout, shard_bytes=60_000)
    assert list(killed.glob(".*"))
    save(model, killed, layout)
    expected = {"config.json", "generation_config.json", f"{LAYOUTS[layout]}.safetensors"}
    assert set(os.listdir(killed)) == expected
    load(on_meta(), killed)


def test_a_full_disk_costs_neither_a_checkpoint_nor_a_config(tmp_path, monkeypatch):
    save(compress(mlp()), tmp_path, shard_bytes=1000)
    Config().save(tmp_path / "a.toml")
    before = listing(tmp_path)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    for attempt in (
        lambda: save(compress(mlp()), tmp_path),
        lambda: Config(tokens=1).save(tmp_path / "a.toml"),
    ):
        with pytest.raises(OSError, match="No space"):
            attempt()
        assert listing(tmp_path) == before


def test_saves_at_the_same_time_leave_one_whole_checkpoint(tmp_path):
    model, start = compress(mlp()), threading.Barrier(4)

    def as_a_rank(_):
        start.wait()
        save(model, tmp_path, shard_bytes=1000)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(as_a_rank, range(4)))
    assert len({path.name.split("-")[1] for path in tmp_path.glob("*.safetensors")}) == 1
    assert torch.equal(load(mlp(), tmp_path).up.weight, model.up.weight)


def test_a_checkpoints_size_is_linear_in_its_shards(tmp_path):
    def build(layers):
        return nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(layers)))

    def size(layers):
        save(compress(build(layers)), tmp_path, shard_bytes=320)
        assert len(listing(tmp_path)) > layers
        load(build(layers), tmp_path)
        return sum(map(len, listing(tmp_path).values()))

    assert size(40) < 4.2 * size(10)
