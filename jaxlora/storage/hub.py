"""Finding the folder that a name stands for, on disk or on the Hugging Face Hub."""

import glob
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxlora.errors import HubError, InputError, first_line
from jaxlora.storage.files import PathLike

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<subfolder>(?:/\w[^/]*)*)/?")
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"
# By the name of the client's error.
_ADVICE = {
    "GatedRepoError": f"It is gated: accept its terms on its page, and then {_LOG_IN}.",
    "RepositoryNotFoundError": f"Check the name. For a private repository, {_LOG_IN}.",
    "RevisionNotFoundError": "Give a branch, tag or commit that it has, or leave the revision out.",
    "HfHubHTTPError": "If the request was denied, check what your token may read. Otherwise try again later.",
    "OfflineModeIsEnabled": "The cache lacks files that are needed. Unset HF_HUB_OFFLINE to download them.",
}


def locate(
    source: PathLike, patterns: Sequence[str], *, spare: Sequence[str] = (), revision: str | None = None
) -> Path:
    """The folder that `source` names: a local one, or one of the Hub's, with the files that match `patterns`.

    A Hub id may go on with a subfolder, as in "owner/name/checkpoint-500". `spare` files are fetched too, but a cache
    that lacks them will do when the Hub cannot supply them.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file; give the folder that holds it.")
    named = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    # A long name that starts with a local folder, such as runs/a/adapter, is a mistyped path.
    if not named or (named["subfolder"] and Path(path.parts[0]).is_dir()):
        raise InputError(f"The folder {path} does not exist. Give a folder or a Hub id such as 'owner/name'.")
    repository, subfolder = named["repository"], named["subfolder"].lstrip("/")

    def fetch(names: Sequence[str]) -> Path:
        prefix = glob.escape(f"{subfolder}/") if subfolder else ""
        return _snapshot(repository, [prefix + name for name in names], revision) / subfolder

    try:
        try:
            folder = fetch([*patterns, *spare])
        except OSError as error:
            if not (spare and hasattr(error, "snapshot_path")):  # Which says that only the cache was left to go by.
                raise
            folder = fetch(patterns)
    except Exception as error:  # The client lets its HTTP library's errors through, and that library varies.
        raise HubError(
            f"{source!r} is not a local folder, and the Hugging Face Hub did not supply it {_explained(error)}"
        ) from error
    if not folder.is_dir():
        raise HubError(f"{repository} has no model, tokenizer or adapter in a folder {subfolder!r}. Check the name.")
    return folder


def hub_id(name: str | None) -> str | None:
    """The repository in a model's recorded name, without any subfolder. A local folder has none."""
    return "/".join(name.split("/")[:2]) if name and not Path(name).is_absolute() else None


def data_commit(repository: str, revision: str | None) -> str:
    """The commit that a data set's branch or tag stands at. Offline, it is the one that was read last."""
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    try:
        return _snapshot(repository, ["README.md", ".gitattributes"], revision, repo_type="dataset").name
    except Exception as error:
        raise HubError(
            f"The data {repository!r} is not a local file or folder, and the Hugging Face Hub did not supply it "
            f"{_explained(error)}"
        ) from error


def data_file(repository: str, commit: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset", revision=commit))
    except Exception as error:
        raise HubError(f"The Hugging Face Hub did not supply {name} of {repository} {_explained(error)}") from error


def commit_of(folder: Path) -> str | None:
    """The Hub's cache keeps each commit of a repository in a folder of that name."""
    return next((part for part in reversed(folder.parts) if re.fullmatch("[0-9a-f]{40}", part)), None)


def _snapshot(repository: str, patterns: list[str], revision: str | None, **kind: Any) -> Path:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # A notebook without widgets gets a text bar.
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

    class Delayed(tqdm):
        """Shows no bar for files that are already there."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})

    return Path(snapshot_download(repository, allow_patterns=patterns, revision=revision, tqdm_class=Delayed, **kind))


def _cause_of(error: BaseException) -> BaseException:
    while type(error).__name__ not in _ADVICE and error.__cause__:
        error = error.__cause__
    return error


def reason_of(error: BaseException) -> str:
    """The Hub's own reason, which the client may have wrapped in an error about its cache."""
    cause = _cause_of(error)
    if (response := getattr(cause, "response", None)) is not None:
        reason = f"{response.status_code}: {getattr(cause, 'server_message', None) or first_line(cause)}"
    else:
        reason = first_line(error if hasattr(error, "snapshot_path") else cause)
    return " ".join(reason.split()).rstrip(".")


def _explained(error: BaseException) -> str:
    advice = _ADVICE.get(type(_cause_of(error)).__name__, "Check the connection, and the room on the disk.")
    return f"({reason_of(error)}). {advice}"
