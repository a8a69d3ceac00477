"""One clip after another from a warm model, each written while the next is made. Imports no torch."""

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

Record = dict[str, Any]


class DeviceLost(RunError):
    """No later take can run in this process."""


@dataclass(frozen=True)
class Take:
    request: Request
    output: PathLike
    save_latents: PathLike | None = None
    preview: PathLike | None = None


class Turn(NamedTuple):
    """One of `made` and `failed` is called, on the writing thread and in the order of the turns."""

    take: Take
    progress: "Progress"  # raising from it ends the take
    made: Callable[[Record], None]
    failed: Callable[[str], None]


def run_turns(runner: "Runner", turns: Iterable[Turn]) -> None:
    """A take that fails does not stop the others. An interruption waits for the clips that are already decoded."""
    with ThreadPoolExecutor(1) as writer:
        writing: list[Future[None]] = []
        for turn in turns:
            take = turn.take
            try:
                finish = runner.start(
                    take.request,
                    take.output,
                    take.save_latents,
                    take.preview,
                    keep_frames=False,
                    progress=turn.progress,
                )
            except Exception as error:
                writing.append(writer.submit(turn.failed, explained(error)))
                _require_device(runner)
            else:
                writing.append(writer.submit(_finish, turn, finish))
            if len(writing) > 1:  # frames must not pile up behind a slow disk
                writing.pop(0).result()
        for future in writing:
            future.result()


def _require_device(runner: "Runner") -> None:
    """After a fault such as an illegal address, CUDA fails every call that the process makes."""
    try:
        runner.device.synchronize()
    except RuntimeError as error:
        raise DeviceLost(f"the GPU can run nothing more in this process ({brief(error)}); start h3gen again") from error


def _finish(turn: Turn, finish: Callable[[], "Result"]) -> None:
    try:
        turn.made(finish().record)
    except Exception as error:
        turn.failed(explained(error))
