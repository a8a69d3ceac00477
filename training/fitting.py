"""The training loop. Tiny models wait on kernel launches, so on a GPU each whole step is one CUDA graph."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

Loss = Callable[[], dict[str, Tensor]]  # draws a batch on the device; "loss" is minimised, and the rest is logged
WARM_UP = 100
REPORTS = 12


@dataclass(frozen=True)
class Run:
    stage: str
    folder: Path
    device: torch.device
    steps: int
    batch: int
    rate: float
    resume: bool
    graphs: bool
    deadline: float  # by `time.time`; a run that would pass it decays its rate sooner

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.device.type == "cuda", cache_enabled=False)

    def log(self, line: str) -> None:
        print(f"{time.strftime('%H:%M:%S')} {self.stage}: {line}", flush=True)


class Muon:
    """Orthogonalised momentum for the blocks' matrices. Unlike torch's own, it batches equal shapes."""

    def __init__(self, matrices: list[nn.Parameter], rate: Tensor) -> None:
        self._groups, self._rate = defaultdict(list), rate
        for matrix in matrices:
            self._groups[matrix.shape].append(matrix)
        self._momenta = [torch.zeros_like(torch.stack(group)) for group in self._groups.values()]

    @torch.no_grad()
    def step(self) -> None:
        for (shape, group), momentum in zip(self._groups.items(), self._momenta, strict=True):
            gradients = torch.stack([matrix.grad for matrix in group])
            x = gradients.lerp_(momentum.lerp_(gradients, 0.05), 0.95)
            x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)).bfloat16()
            x = x.mT if shape[0] > shape[1] else x
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            x = x.mT if shape[0] > shape[1] else x
            change = torch.stack(group).mul_(0.1).add_(x, alpha=0.2 * max(shape) ** 0.5).mul_(self._rate)
            torch._foreach_sub_(group, change.unbind())


def fit(run: Run, model: nn.Module, losses: Sequence[Loss]) -> None:
    """Train on the losses in turn, at a learning rate that rises briefly and then falls to zero."""
    named = {name: x for name, x in model.named_parameters() if x.requires_grad}
    parameters, rate = [*named.values()], torch.zeros((), device=run.device)
    matrices = {name: x for name, x in named.items() if x.ndim == 2 and "blocks" in name and "adaln" not in name}
    others = [x for name, x in named.items() if name not in matrices]
    adam = torch.optim.Adam(others, rate, (0.9, 0.99), fused=True, capturable=run.device.type == "cuda")
    muon = Muon([*matrices.values()], rate)
    totals: dict[str, Tensor] = defaultdict(partial(torch.zeros, (), device=run.device))
    for x in parameters:
        x.grad = torch.zeros_like(x)

    def step(loss: Loss) -> None:
        figures = loss()
        gradients = torch.autograd.grad(figures["loss"], parameters, materialize_grads=True)
        torch._foreach_copy_([x.grad for x in parameters], gradients)
        figures["gradient"] = nn.utils.clip_grad_norm_(parameters, 1.0)
        adam.step()
        muon.step()
        for name, figure in figures.items():
            totals[name].add_(figure.detach())

    steps = {loss: partial(step, loss) for loss in losses}
    if run.graphs:
        steps = dict(zip(steps, _captured([*steps.values()]), strict=True))
        torch._foreach_zero_([*totals.values()])
    run.log(f"{sum(x.numel() for x in parameters):,} parameters, {run.steps} steps of {run.batch}")

    start, done, counted, progress = time.time(), 0, 0, 0.0
    while progress < 1:
        rate.fill_(run.rate * min((done + 1) / WARM_UP, 1) * min(1.5 * (1 - progress), 1))
        steps[losses[done % len(losses)]]()
        done += 1
        if done % 16 == 0 and not totals["loss"].isfinite():  # this also keeps the host near the device
            raise FloatingPointError(f"{run.stage} diverged by step {done}; lower --rate")
        earlier, progress = progress, max(done / run.steps, (time.time() - start) / max(run.deadline - start, 1))
        if int(progress * REPORTS) > int(earlier * REPORTS):
            means = "  ".join(f"{name} {total / (done - counted):.4g}" for name, total in totals.items())
            run.log(f"step {done}  {done / (time.time() - start):.0f}/s  {means}")
            torch._foreach_zero_([*totals.values()])
            counted = done
    if done < run.steps:
        run.log(f"the time limit ended it after {done} steps, so the seed will not repeat this run")


def _captured(steps: list[Callable[[], None]]) -> list[Callable[[], None]]:
    """Capture each step as a CUDA Graph, in one memory pool. The rate is still zero, so no weight changes."""
    stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for step in 2 * steps:
            step()
    for step in steps:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool, stream):
            step()
    torch.cuda.synchronize()
    return [graph.replay for graph in graphs]


def save(model: nn.Module, folder: Path) -> None:
    """Save a model in fp16, which halves the size and keeps three more bits than bf16."""
    nn.Module.to(model, "cpu", torch.float16).save_pretrained(folder)


def restore(kind: Any, folder: Path, device: torch.device) -> Any:
    """One of diffusers' models, in fp32. Its `from_pretrained` would need accelerate."""
    model = kind.from_config(kind.load_config(folder))
    model.load_state_dict(load_file(folder / "diffusion_pytorch_model.safetensors"))
    return model.to(device)
