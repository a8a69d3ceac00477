"""Making one clip after another on a loaded model, each written while the next is denoised. Imports no torch."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engine.errors import RunError, brief, explained
from ..engine.files import PathLike
from .request import Request

if TYPE_CHECKING:
    from ..engine.measure.record import Progress
    from .outputs.result import Result
    from .runner import Runner

Record = dict[str, Any]  # a finished run record, as its JSON


class DeviceLost(RunError):
    """The GPU has had a fault after which nothing more can run in this process."""


@dataclass(frozen=True)
class Take:
    """One clip to make: its request, and where its files go."""

    request: Request
    output: PathLike
    save_latents: PathLike | None = None
    preview: PathLike | None = None


class QueuedTake(NamedTuple):
    """A take with its callbacks. Either `made` or `failed` is called, on the writing thread and in queue order."""

    take: Take
    progress: "Progress"  # raising from it ends the take
    made: Callable[[Record], None]
    failed: Callable[[str], None]


def run_takes(runner: "Runner", queue: Iterable[QueuedTake]) -> None:
    """Make each take, going on past any that fails. An interruption waits for the clips that are already decoded."""
    with ThreadPoolExecutor(1) as writer:
        writing: list[Future[None]] = []
        for queued in queue:
            take = queued.take
            try:
                write = runner.start(
                    take.request,
                    take.output,
                    take.save_latents,
                    take.preview,
                    keep_frames=False,
                    progress=queued.progress,
                )
            except Exception as error:
                writing.append(writer.submit(queued.failed, explained(error)))
                _require_device(runner)
            else:
                writing.append(writer.submit(_write_and_report, queued, write))
            if len(writing) > 1:  # frames must not pile up behind a slow disk
                writing.pop(0).result()
        for future in writing:
            future.result()


def _require_device(runner: "Runner") -> None:
    """Raise if the GPU is lost. After a fault such as an illegal address, CUDA fails every call of the process."""
    try:
        runner.device.synchronize()
    except RuntimeError as error:
        raise DeviceLost(f"the GPU can run nothing more in this process ({brief(error)}); start h3gen again") from error


def _write_and_report(queued: QueuedTake, write: Callable[[], "Result"]) -> None:
    try:
        queued.made(write().record)
    except Exception as error:
        queued.failed(explained(error))
