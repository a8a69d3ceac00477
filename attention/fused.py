"""Our own kernels for `sage` and `sparse`. The `triton` provider runs on any GPU; `h3gen` is the best for this one."""

from types import ModuleType

from ..engine.device import Device
from .call import Answer, Call
from .kernels import portable
from .kernels.operands import make_operands

HOPPER_HEAD_SIZES = (64, 128)


def attend(call: Call, device: Device) -> Answer:
    if device.capability == 90 and call.q.is_cuda and call.q.shape[3] in HOPPER_HEAD_SIZES:
        from .kernels import hopper

        return _attend(call, device, hopper)
    return attend_portable(call, device)


def attend_portable(call: Call, device: Device) -> Answer:
    return _attend(call, device, portable)


def _attend(call: Call, device: Device, loop: ModuleType) -> Answer:
    operands = make_operands(call, loop.form(device))
    out = call.q.new_empty(call.q.shape)
    loop.forward(out, operands, device)
    if operands.routes is None:
        return Answer(out)
    counts = operands.routes.counts
    return Answer(out, counts.sum() / (counts.numel() * counts.shape[1]))
