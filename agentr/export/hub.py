"""Push an exported folder to the Hugging Face Hub, as one commit that also removes the last push's files.

The repository's other files stay, unless one has the name of an exported file.

Pushes are tested with the real `huggingface_hub` 2.8.0 client against a loopback stand-in written from that client's
source, over LFS. They were not tested against the Hub itself, nor over Xet, the client's default transfer.
"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from agentr.errors import AgentRError, UsageError
from agentr.export.folder import MANIFEST, exported_files, read_manifest

log = logging.getLogger(__name__)

_REMEDIES = {
    401: "The token was not accepted: run `hf auth login`, or set HF_TOKEN.",
    403: "Use a token with write access, and a namespace that you may write to.",
    404: "Check the repository's name, and that the token may see it.",
    429: "Too many requests: wait, then push again.",
}


def check_repo_name(repo: str) -> None:
    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise UsageError("--push takes a repository's name, such as my-name/revisions, not a URL or a path.") from None


def require_token() -> str:
    token = get_token()
    if not token:
        raise UsageError("No Hugging Face token is set. Run `hf auth login`, or set HF_TOKEN to one with write access.")
    return token


def push_folder(folder: Path, repo: str, repo_type: str, *, public: bool) -> str:
    """Upload the files that the export wrote, and nothing else in the folder. Returns the repository's URL."""
    token = require_token()
    try:
        return _push(HfApi(token=token), folder, repo, repo_type, public)
    except AgentRError:
        raise
    except Exception as error:  # the client raises the errors of its HTTP library and of its Xet extension as they are
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            reason = f"the Hub answered {status} ({cause.server_message or cause.response.reason_phrase})"
            remedy = _REMEDIES.get(status, "Push again later.")
        else:
            reason, remedy = f"{type(error).__name__}: {error}", "Check that, and the connection, then push again."
        reason = " ".join(reason.replace(token, "<token>").split())[:400].rstrip(".")
        raise AgentRError(f"Cannot push to {repo}: {reason}. {remedy}") from None


def _push(api: HfApi, folder: Path, repo: str, repo_type: str, public: bool) -> str:
    url = api.create_repo(repo, repo_type=repo_type, private=not public, exist_ok=True)
    repo = url.repo_id  # with the user's namespace, if none was given
    private = api.repo_info(repo, repo_type=repo_type).private  # creating leaves an existing repository as it is
    if not private and not public:
        raise UsageError(f"{repo} exists and is public. Pass --public to push there, or choose another name.")
    if private and public:
        raise UsageError(
            f"{repo} exists and is private, and --public never publishes its files or history. Push without --public, "
            "choose a new name, or change its visibility on the Hub."
        )
    remote = set(api.list_repo_files(repo, repo_type=repo_type))
    pushed: set[str] = set()
    if MANIFEST in remote:
        pushed = {MANIFEST, *_last_push(api, repo, repo_type)}
    names = {*exported_files(folder), MANIFEST}
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, folder / name) for name in sorted(names)),
        *(CommitOperationDelete(name) for name in sorted((pushed & remote) - names)),
    ]
    api.create_commit(repo, operations, commit_message="Export from Agent-R", repo_type=repo_type)
    replaced = sorted((remote & names) - pushed)
    if replaced:
        log.warning("Replaced in %s, and still in its history: %s", repo, ", ".join(replaced))
    return str(url)


def _last_push(api: HfApi, repo: str, repo_type: str) -> set[str]:
    with TemporaryDirectory() as cache:
        path = api.hf_hub_download(repo, MANIFEST, repo_type=repo_type, cache_dir=cache)
        return set(read_manifest(Path(path), f"{MANIFEST} in {repo}"))
