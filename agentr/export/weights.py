"""A run's adapter, alone or merged into its model, with no path of this machine left in its files."""

import shutil
from pathlib import Path
from typing import Any

from agentr.config import ModelSpec
from agentr.errors import UsageError
from agentr.export.provenance import public_name
from agentr.export.selection import Source
from agentr.files import read_json, write_json
from agentr.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config, holds_all_weights
from agentr.store.run import Iteration


def newest_with_adapter(source: Source) -> Iteration:
    trained = [iteration for iteration in source.iterations if iteration.adapter.is_dir()]
    if trained:
        adapter_config(trained[-1].adapter)
        return trained[-1]
    others = ", ".join(str(iteration.number) for iteration in source.run.iterations() if iteration.adapter.is_dir())
    remedy = f"Choose --iteration from: {others}." if others else "Make one with agentr train."
    raise UsageError(f"{source.run.folder} has no adapter to export. {remedy}")


def write_adapter(folder: Path, adapter: Path, spec: ModelSpec) -> None:
    """Copy only the two files that PEFT loads: anything else beside them may name local paths."""
    if holds_all_weights(adapter):
        raise UsageError(f"All weights were trained in {adapter}, so there is no LoRA adapter. Use --format merged.")
    config = adapter_config(adapter)
    config["base_model_name_or_path"] = spec.model or config.get("base_model_name_or_path")
    write_json(folder / ADAPTER_CONFIG, _without_paths(config), indent=True)
    shutil.copyfile(adapter / ADAPTER_WEIGHTS, folder / ADAPTER_WEIGHTS)


def write_merged(folder: Path, adapter: Path, spec: ModelSpec) -> None:
    from agentr.model.loading import save_merged

    save_merged(spec.require_model(), spec.engine, adapter, folder)
    for path in folder.glob("*config.json"):
        config = read_json(path)
        public = _without_paths(config)
        if public != config:
            write_json(path, public, indent=True)


def _without_paths(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item, key) for key, item in value.items()}
    if isinstance(value, str) and value and name.endswith(("_path", "_file")):
        return public_name(value)
    return value
