"""The files of a Hub dataset, fetched one at a time as the reader gets to them. No code of the dataset's runs."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agentr.errors import UsageError
from agentr.readers.layout import CARD, choose_files


def hub_files(repo: str, config: str | None, split: str | None, counts: Counter[str]) -> Iterator[tuple[str, Path]]:
    from huggingface_hub import HfApi, hf_hub_download

    try:
        info = HfApi().dataset_info(repo)
        names = [sibling.rfilename for sibling in info.siblings or []]

        def fetch(name: str) -> Path:
            return Path(hf_hub_download(repo, name, repo_type="dataset", revision=info.sha))

        for name in choose_files(repo, names, fetch(CARD) if CARD in names else None, config, split, counts):
            yield f"{repo}/{name}", fetch(name)
    except (OSError, ValueError) as error:
        raise UsageError(f"{repo}: no such file or folder, and the Hub did not give it.") from error
