"""Why a model would not load, in one message."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub
from safetensors import SafetensorError

from lumos_mi.core.errors import LumosError, ModelError, some, suggestion
from lumos_mi.models.devices import ran_out
from lumos_mi.models.loading.aliases import ALIASES

_POINTER = b"version https://git-lfs"
_LARGEST_POINTER = 1024


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _pointers(folder: Path) -> list[str]:
    """The files that a clone without Git LFS has left as pointers."""
    small = (file for file in folder.glob("*") if file.is_file() and file.stat().st_size < _LARGEST_POINTER)
    return sorted(file.name for file in small if file.read_bytes().startswith(_POINTER))


def reason(error: Exception, name: str) -> str:
    """transformers turns most failures into an OSError, so the hub's own error is looked for among its causes."""

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in _chain(error))

    if ran_out(error):
        return 'it does not fit in memory. Try stream=True, dtype="bfloat16" or device="auto".'
    if pointers := _pointers(Path(name)):
        return f"it has Git LFS pointers in place of {some(pointers, 3)}. Run `git lfs pull` there."
    if isinstance(error, SafetensorError | EOFError) or "PytorchStreamReader" in str(error):
        return "a file of weights is cut short or damaged. Download or copy it again."
    if isinstance(error, pickle.UnpicklingError):
        return "a file of weights is damaged, or holds more than tensors, which is never unpickled."
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which is never run. If you trust it, load it yourself and pass the model."
    if caused_by(hub.GatedRepoError):
        return "it is gated. Accept its terms on its Hugging Face page, and then run `hf auth login`."
    if caused_by(hub.RevisionNotFoundError):
        return "it has no such revision. Pythia's are named like step1000."
    if caused_by(hub.RepositoryNotFoundError) or caused_by(hub.HFValidationError):
        close = suggestion(name, ALIASES.values() if "/" in name else ALIASES)
        return f"the hub has no such model.{close} If it is private, run `hf auth login`."
    if caused_by(hub.LocalEntryNotFoundError) and not Path(name).is_dir():
        answer = next((cause for cause in _chain(error) if isinstance(cause, hub.HfHubHTTPError)), None)
        what = "could not be reached" if answer is None else f"answered {answer.response.status_code}"
        return f"it is not in the local cache, and the hub {what}. Check the name, the network and HF_HUB_OFFLINE."
    if isinstance(error, KeyError):
        return f"one of its files lacks the entry {error}."
    return " ".join(str(error).strip().partition("\n\n")[0].split())[:400]


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except LumosError:
        raise
    # Each library that reads a part of a checkpoint has errors of its own.
    except Exception as error:
        label = name if revision is None else f"{name} at revision {revision}"
        raise ModelError(f"Could not load {label}: {reason(error, name)}") from error
