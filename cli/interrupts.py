"""Every request to stop becomes a KeyboardInterrupt, at a moment when the run can still save its latents."""

import _thread
import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
_CONSOLE_CLOSING = 2, 5, 6  # Windows' CTRL_CLOSE_EVENT, CTRL_LOGOFF_EVENT and CTRL_SHUTDOWN_EVENT


@dataclass
class _State:
    received: bool = False
    deferring: bool = False
    pending: bool = False


_state = _State()  # signals belong to the process


@contextmanager
def signals_interrupt() -> Iterator[None]:
    """Make a `kill` or a closed terminal end the block as Ctrl-C does. `nohup` still holds."""
    _state.received = _state.deferring = _state.pending = False
    with ExitStack() as stack:
        for number in _SIGNALS:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                stack.callback(signal.signal, number, signal.signal(number, _interrupt))
        if hasattr(ctypes, "windll"):
            stack.enter_context(_closed_console_interrupts())
        try:
            yield
        except Exception as error:
            if not _state.received:
                raise
            interruption = KeyboardInterrupt()  # a library that is interrupted while it loads raises its own error
            interruption.__notes__ = getattr(error, "__notes__", [])
            raise interruption from error


def defer_interrupt() -> None:
    """Hold back the next interruption until `allow_interrupt`. A second one is not held back."""
    _state.deferring = True


def allow_interrupt() -> None:
    """Stop holding interruptions back, and raise the one that was held, if any."""
    _state.deferring = False
    if _state.pending:
        _state.pending = False
        raise KeyboardInterrupt


def _interrupt(number: int, frame: FrameType | None) -> None:
    if _state.received and number == getattr(signal, "SIGHUP", None):
        return  # both the shell and the kernel send it, and the second would cut the saving short
    _state.received = True
    _state.pending = _state.deferring and not _state.pending
    if not _state.pending:
        raise KeyboardInterrupt


@contextmanager
def _closed_console_interrupts() -> Iterator[None]:
    """Make a closed Windows console interrupt the block.

    Windows ends the process when the handler returns, or after five seconds, so the handler waits for the block.
    """
    ended = threading.Event()

    def closing(event: int) -> bool:
        if event in _CONSOLE_CLOSING:
            _thread.interrupt_main()
            ended.wait()
        return event in _CONSOLE_CLOSING

    handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(closing)  # type: ignore[attr-defined]
    register = ctypes.windll.kernel32.SetConsoleCtrlHandler  # type: ignore[attr-defined]
    register(handler, True)
    try:
        yield
    finally:
        ended.set()
        register(handler, False)
