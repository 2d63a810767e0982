"""Where a checkpoint's files come from: a folder, or a name on the Hugging Face hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files

from fx_quant.deploy.checkpoints import files, reading
from fx_quant.deploy.checkpoints.files import ADAPTER_CONFIG, CONFIG
from fx_quant.deploy.checkpoints.hub import kinds, layers

_DOWNLOAD_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "token"
_IN_PLACE_OF_A_MODEL = {
    "model_index.json": " For a pipeline, name its model, as in subfolder='transformer'.",
    ADAPTER_CONFIG: " It holds an adapter. Load its base model, and then add the adapter to that.",
}


class Source:
    def __init__(self, name: str | os.PathLike[str], options: dict[str, Any], marker: str = CONFIG) -> None:
        """Takes the arguments that say where the files are out of `options`.

        `marker` is a file that shows the source to hold a model, even with no config.json.
        """
        self.name = os.fspath(name)
        self.options = {key: options.pop(key) for key in (*_DOWNLOAD_OPTIONS, "subfolder") if key in options}
        config = self.fetch(marker) or self.fetch(CONFIG)
        if config is None:
            advice = next((text for file, text in _IN_PLACE_OF_A_MODEL.items() if self.fetch(file)), "")
            raise FileNotFoundError(f"{self} has no {CONFIG}.{advice}")
        self.folder = config.parent

    def __str__(self) -> str:
        return "/".join(filter(None, (self.name, self.options.get("subfolder"))))

    def fetch(self, file: str) -> Path | None:
        """The file's path on this machine, or None if the source has no such file."""
        if Path(self.name).is_dir():
            return path if (path := Path(str(self), file)).is_file() else None
        if Path(self.name).is_absolute() or self.name.startswith("."):
            raise FileNotFoundError(f"There is no folder {self.name}.")
        try:
            return Path(hf_hub_download(self.name, file, **self.options))
        except errors.EntryNotFoundError:
            return None

    def table(self, file: str) -> dict[str, Any] | None:
        return files.read_json(path) if (path := self.fetch(file)) else None

    def base(self) -> "Source":
        """The source of the model, which is another if this one holds only an adapter."""
        if self.fetch(CONFIG):
            return self
        adapter = self.table(ADAPTER_CONFIG) or {}
        if not isinstance(name := adapter.get("base_model_name_or_path"), str) or not name:
            raise FileNotFoundError(f"{self} holds an adapter, and its {ADAPTER_CONFIG} names no base model.")
        options = {key: each for key, each in self.options.items() if key not in ("revision", "subfolder")}
        return Source(
            name, options | {"revision": adapter["revision"]} if adapter.get("revision") else options
        )

    def names(self) -> list[str]:
        """The names of all its files, with those in folders."""
        if Path(self.name).is_dir():
            return [
                path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()
            ]
        names = list_repo_files(
            self.name, revision=self.options.get("revision"), token=self.options.get("token")
        )
        prefix = f"{self.options.get('subfolder') or ''}/".lstrip("/")
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def fetch_weights(self, single: str, index: str) -> list[Path]:
        """The one file, or else the shards that `index` lists, or else none."""
        entry = self.fetch(single) or self.fetch(index)
        return [self.fetch(shard.name) or shard for shard in files.shards_of(entry)] if entry else []

    def fetch_if_quantized(self) -> bool:
        """Whether the checkpoint is quantized already. If so, `folder` now holds all of it."""
        self.fetch(files.MODELOPT_CONFIG)
        if self.fetch_weights(*files.entry_names(files.NATIVE_STEM)):
            return True
        if (settings := reading.hub_settings(self.folder)) is None:
            return False
        kinds.reader_for(settings)  # Before a long download.
        self.fetch_weights(*files.entry_names(files.HUB_STEM))
        return True

    def check_has_no_codes(self) -> None:
        """Before a library's own loader opens a checkpoint that claims not to be quantized."""
        with reading.loading(self):
            paths = self.fetch_weights(*files.entry_names(files.HUB_STEM))
            layers.check_has_no_codes(files.read_tensors(paths)[0])
