"""A planned request's prompt: the notices about it, and `--rewrite`."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ...engine.errors import InputError, brief
from ...engine.measure.record import Run
from ...engine.runtime.device import Device
from ...engine.runtime.memory import GIB, Demand, DoesNotFit, Footprint, Memory
from ..family import Plan
from ..models.registry import family_named
from ..request import STAND_IN_PROMPT, Request
from ..upscale import with_draft_settings
from .chat import answers, compute_dtype, load_chat_model
from .files import Rewriter, asks_rewrite, is_hub_id, open_rewriter, require_extra, rewriter_flags
from .format import MANUAL, Shot
from .parts import Brief

MAX_IDEA_CHARACTERS = 4000
KEPT_ANSWERS = 256  # more than a batch encodes ahead
NF4_BYTES = 0.53  # of a weight, with its scales
WORKING_BYTES = GIB // 2  # the cache of keys and values, and a weight in 16 bits


class Rewritten(NamedTuple):
    """The prompt that a request gets, and the keys that its record gains."""

    prompt: str
    origin: dict[str, Any]

    def applied(self, request: Request) -> Request:
        """The request with this prompt, which asks for no rewrite."""
        request = with_draft_settings(request)  # a draft's references come only to a request without a prompt
        return replace(request, prompt=self.prompt, rewrite=False, rewriter=None, rewriter_adapter=None)


class _Answer(NamedTuple):
    parts: dict[str, str]
    precision: str


class Prompts:
    """Checks and rewrites the prompts of one family. No chat model stays in memory between calls."""

    def __init__(self, family: str, device: Device, memory: Memory) -> None:
        self._format, self._device, self._memory = family_named(family).prompts, device, memory
        self._answers: dict[tuple[str, Brief, int], _Answer] = {}  # the newest last

    def check(self, plan: Plan, run: Run) -> None:
        """Warn of a prompt's mistakes, and check its rewriter as far as that needs no download."""
        request = plan.clip.request
        if asks_rewrite(request):
            flags = rewriter_flags(request.rewriter, request.rewriter_adapter)
            if not is_hub_id(flags["rewriter"]):
                open_rewriter(request.rewriter, request.rewriter_adapter)
            if self._rewrites(plan):
                run.record.request |= flags
                if len(request.prompt) > MAX_IDEA_CHARACTERS:
                    raise InputError(f"--rewrite takes an idea of up to {MAX_IDEA_CHARACTERS:,} characters; shorten it")
        elif plan.wants_format and request.prompt != STAND_IN_PROMPT and not self._format.is_complete(request.prompt):
            run.warn(f"this model was trained on prompts in labelled fields; write them ({MANUAL}), or add --rewrite")
        run.warn(*self.notices(plan, request.prompt))

    def notices(self, plan: Plan, prompt: str) -> list[str]:
        return self._format.notices(prompt, _shot(plan))

    def write_ahead(self, plans: Sequence[Plan], run: Run) -> None:
        """Have the plans' rewriters answer, each loaded once."""
        wanted = {_key(plan): _rewriter(plan) for plan in plans if self._rewrites(plan)}
        for stamp, rewriter in {rewriter.stamp: rewriter for rewriter in wanted.values()}.items():
            with run.stage("encode", part="rewrite"):
                if keys := [key for key in wanted if key[0] == stamp and key not in self._answers]:
                    own = [] if self._device.ranks.rank else self._ask(rewriter, [key[1:] for key in keys], run)
                    self._answers |= dict(zip(keys, self._device.ranks.agree(own), strict=True))
        self._answers = dict(list(self._answers.items())[-KEPT_ANSWERS:])

    def rewritten(self, plan: Plan, run: Run) -> Rewritten | None:
        """The plan's prompt in the family's format, if its request asks for that."""
        request = plan.clip.request
        if not asks_rewrite(request):
            return None
        if not self._rewrites(plan):
            reason = "is in the model's format already" if plan.clip.steps else "is not read"
            run.warn(f"the prompt {reason}, so it is not rewritten")
            return Rewritten(request.prompt, {})
        self.write_ahead([plan], run)
        answer, flags = self._answers[_key(plan)], rewriter_flags(request.rewriter, request.rewriter_adapter)
        parts = _brief(plan).kept(answer.parts)
        if answer.precision == "nf4":
            run.warn("memory is short, so the rewriter runs in NF4")
        for subject, text in (("picture", parts.get("Look") or parts["Motion"]), ("sound", parts["Sounds"])):
            if not text:
                run.warn(f"the rewriter wrote nothing usable about the {subject}; try another --seed or --rewriter")
        made = {"model": flags["rewriter"], "adapter": flags.get("rewriter_adapter"), "precision": answer.precision}
        prompt = self._format.compose(request.prompt, parts, _shot(plan))
        return Rewritten(prompt, {"rewritten_from": request.prompt, "rewriter": made})

    def _rewrites(self, plan: Plan) -> bool:
        request = plan.clip.request
        return asks_rewrite(request) and plan.clip.steps > 0 and not self._format.is_complete(request.prompt)

    def _ask(self, rewriter: Rewriter, asked: list[tuple[Brief, int]], run: Run) -> list[_Answer]:
        nf4 = self._make_room(rewriter)
        self._memory.forget()  # a transformer leaves no room for the rewriter
        precision = "nf4" if nf4 else "bf16" if self._device.has_bf16 else "fp32"
        run.progress("rewrite", 0, len(asked))
        model, made = None, []
        try:
            model = load_chat_model(rewriter, self._device, nf4=nf4)
            for one in asked:  # alone, so that a batch gives each clip the words that `generate` would
                made.append(_Answer(answers(model, rewriter.tokenizer, [one])[0], precision))
                run.progress("rewrite", len(made), len(asked))
        finally:
            del model
            gc.collect()
            torch.cuda.empty_cache()
        return made

    def _make_room(self, rewriter: Rewriter) -> bool:
        """Make room for the rewriter on the device, and return whether it fits only in NF4."""
        itemsize, (embeddings, others) = compute_dtype(self._device).itemsize, _count_weights(rewriter)

        def fit(bytes_a_weight: float) -> None:
            footprint = Footprint(working=WORKING_BYTES, fixed=int(embeddings * itemsize + others * bytes_a_weight))
            self._memory.make_room(*self._memory.fit(Demand(footprint, "the rewriter", "use a smaller --rewriter")))

        try:
            fit(itemsize)
        except DoesNotFit:
            fit(NF4_BYTES)
            require_extra("the rewriter fits only in NF4, which")
            return True
        return False


def _count_weights(rewriter: Rewriter) -> tuple[int, int]:
    """The weights of a rewriter's embeddings and head, which NF4 leaves as they are, and all its others."""
    counts: dict[str, int] = {}
    for path in rewriter.weight_files:
        try:
            with safe_open(path, "pt") as file:
                counts |= {key: math.prod(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {path} ({brief(error)}); download it again") from error
    embeddings = sum(count for key, count in counts.items() if "embed" in key or "lm_head" in key)
    return embeddings, sum(counts.values()) - embeddings


def _shot(plan: Plan) -> Shot:
    clip, request = plan.clip, plan.clip.request
    given = request.first_frame is not None, request.last_frame is not None, bool(request.references)
    return Shot(clip.delivered / clip.fps, tuple(plan.tags), *given)


def _brief(plan: Plan) -> Brief:
    request, shot = plan.clip.request, _shot(plan)
    clips = request.init, request.extend, request.upscale, *request.guides
    pictured = shot.first_frame or shot.last_frame or shot.references or any(file is not None for file in clips)
    return Brief(request.prompt, shot.seconds, pictured)


def _rewriter(plan: Plan) -> Rewriter:
    return open_rewriter(plan.clip.request.rewriter, plan.clip.request.rewriter_adapter)


def _key(plan: Plan) -> tuple[str, Brief, int]:
    """All that decides a plan's answer: the rewriter's files, the brief and the seed."""
    return _rewriter(plan).stamp, _brief(plan), plan.clip.seed
