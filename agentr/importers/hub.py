"""The files of a Hub dataset, fetched one at a time as the reader gets to them. No code of the dataset's runs."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from agentr.errors import AgentRError, UsageError
from agentr.importers.layout import choose_files

_TIMEOUT = 30.0


def hub_files(repo: str, config: str | None, split: str | None, counts: Counter[str]) -> Iterator[tuple[str, Path]]:
    from httpx2 import HTTPError
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        info = HfApi().dataset_info(repo, timeout=_TIMEOUT)
        names = [sibling.rfilename for sibling in info.siblings or []]

        def fetch(name: str) -> Path:
            return Path(hf_hub_download(repo, name, repo_type="dataset", revision=info.sha))

        for name in choose_files(repo, names, fetch, config, split, counts):
            yield f"{repo}/{name}", fetch(name)
    except HFValidationError as error:
        raise UsageError(f"Cannot read {repo}: no such file or folder, and a Hub id is OWNER/NAME.") from error
    except (HTTPError, OSError, ValueError) as error:
        # The client's own text is left out: it can hold a signed address.
        status, cause = None, getattr(error, "strerror", None) or type(error).__name__
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            cause = f"status {status}"
        if status in (401, 403, 404):
            raise UsageError(
                f"Cannot read {repo}: no such file or folder, and the Hub has no such dataset that you may read. "
                "Check the name; a private or gated dataset needs hf auth login."
            ) from error
        raise AgentRError(
            f"Cannot read {repo}: no such file or folder, and fetching it from the Hub failed ({cause}). "
            f"Try again, or give the folder that hf download --repo-type dataset {repo} makes."
        ) from error
