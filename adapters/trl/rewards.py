"""Seeing a trainer's completions and scores. No callback does, but its reward functions do."""

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from transformers import TrainerCallback

from rlbus.adapters.patching import replaced
from rlbus.adapters.trl import private
from rlbus.events import RolloutEnd
from rlbus.events.rollouts import failed

_ONLOOKER = "rlbus"


class Rewards:
    """Collects this rank's part of one batch of completions at a time."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._names = _distinct(trainer.reward_func_names)
        self._ends: list[RolloutEnd] = []
        self._scores: dict[int, list[Any]] = {}  # by the place of the function
        self._masks: list[list[int]] | None = None
        self._calls = 0  # of the reward functions, under way
        self._batch = (-1, 0)  # the step, and how many came before it in that step

    @contextmanager
    def watching(self) -> Iterator[Self]:
        """Wrap the reward functions and hook the reward models, for the block."""
        trainer = self._trainer
        with ExitStack() as stack:
            funcs = list(trainer.reward_funcs)
            for index, func in enumerate(funcs):
                if isinstance(func, torch.nn.Module):
                    hook = functools.partial(self._hear_model, index)
                    stack.enter_context(func.register_forward_hook(hook))
                else:
                    funcs[index] = self._wrapped(index, func)
            stack.enter_context(replaced(trainer, reward_funcs=funcs))
            if all(isinstance(func, torch.nn.Module) for func in funcs):
                stack.enter_context(_with_onlooker(trainer, self._look))
            stack.enter_context(private.hearing_masks(trainer, self._hear_masks))
            yield self

    def take(self, error: BaseException | None = None) -> list[RolloutEnd]:
        """Return the new batch, if any. If `error` cut its scoring off, it has failed."""
        ends, scores, self._ends, self._scores = self._ends, self._scores, [], {}
        columns = {index: column for index, column in scores.items() if len(column) == len(ends)}
        # By way of text, a weight of 0.1 in float32 is 0.1 again.
        weights = [float(str(weight)) for weight in self._trainer.reward_weights.cpu().numpy()]
        for row, end in enumerate(ends):
            own = {index: columns[index][row] for index in sorted(columns)}
            end.scores = {self._names[index]: score for index, score in own.items()}
            parts = [weights[index] * score for index, score in own.items() if score is not None]
            end.total = sum(part for part in parts if not math.isnan(part)) if parts else None
        if error is not None and len(columns) < len(self._names):
            return [failed(end, error) for end in ends]
        return ends

    def _wrapped(self, index: int, func: Callable[..., Any]) -> Callable[..., Any]:
        def call(**batch: Any) -> list[Any]:
            with self._calling(batch):
                return self._hear_scores(index, func(**batch))

        async def call_async(**batch: Any) -> list[Any]:
            with self._calling(batch):
                return self._hear_scores(index, await func(**batch))

        return call_async if _is_async(func) else call

    @contextmanager
    def _calling(self, batch: dict[str, Any]) -> Iterator[None]:
        self._look(**batch)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def _look(self, prompts: list[Any], **batch: Any) -> list[None]:
        """Note the completions, as the first function gets them. To TRL, give no score."""
        if not self._ends:
            self._ends = list(self._unscored(prompts, batch))
        return [None] * len(prompts)

    def _unscored(self, prompts: list[Any], batch: dict[str, Any]) -> Iterator[RolloutEnd]:
        trainer = self._trainer
        step, is_training = trainer.state.global_step, trainer.model.training
        self._batch = step, self._batch[1] + 1 if step == self._batch[0] else 0
        size = trainer.num_generations if is_training else trainer.num_generations_eval
        before = trainer.accelerator.process_index * len(prompts)  # a group may straddle ranks
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        last_tokens = {*trainer.eos_token_ids, tokenizer.pad_token_id}
        tasks = batch.get("task", [None] * len(prompts))
        for row, (prompt, ids) in enumerate(zip(prompts, batch["completion_ids"], strict=True)):
            yield RolloutEnd(
                task=_text_of(prompt) if tasks[row] is None else tasks[row],
                group=f"{step}-{self._batch[1]}-{(before + row) // size}",
                version=step,
                tokens=len(ids) if self._masks is None else int(sum(self._masks[row])),
                truncated=int(ids[-1]) not in last_tokens,
                messages=_said("user", prompt) + _said("assistant", batch["completions"][row]),
                lag=0,
                source="train" if is_training else "eval",
            )

    def _hear_scores(self, index: int, scores: Any) -> list[Any]:
        given = list(scores)
        numbers = (math.nan if score is None else float(score) for score in given)
        self._scores[index] = [None if math.isnan(one) else one for one in numbers]  # as in TRL
        return given

    def _hear_model(self, index: int, model: Any, inputs: Any, output: Any) -> None:
        if not self._calls:  # or a function is using the model for its own ends
            self._hear_scores(index, output.logits[:, 0].tolist())

    def _hear_masks(self, masks: list[list[int]] | None) -> None:
        self._masks = masks


class _HideOnlooker(TrainerCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        for logs in (given["logs"], state.log_history[-1]):
            for key in [key for key in logs if f"rewards/{_ONLOOKER}/" in key]:
                del logs[key]


@contextmanager
def _with_onlooker(trainer: Any, look: Callable[..., Any]) -> Iterator[None]:
    """A model is given tokens alone. So add a function that gives no score, and hide its logs."""
    weights, hide = trainer.reward_weights, _HideOnlooker()
    with replaced(
        trainer,
        reward_funcs=[*trainer.reward_funcs, look],
        reward_func_names=[*trainer.reward_func_names, _ONLOOKER],
        reward_processing_classes=[*trainer.reward_processing_classes, None],
        reward_weights=torch.cat([weights, weights.new_zeros(1)]),
    ):
        trainer.callback_handler.callbacks.insert(0, hide)
        try:
            yield
        finally:
            trainer.remove_callback(hide)
            private.forget_reward(trainer, _ONLOOKER)


def _is_async(func: Any) -> bool:
    while isinstance(func, functools.partial):
        func = func.func
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(func.__call__)


def _distinct(names: list[str]) -> list[str]:
    """Two lambdas have one name, and a model that was built in memory has none."""
    seen, distinct = Counter[str](), []
    for name in (name or "model" for name in names):
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct


def _said(role: str, text: Any) -> list[Any]:
    return [{"role": role, "content": text}] if isinstance(text, str) else list(map(dict, text))


def _text_of(prompt: Any) -> str:
    texts = []
    for message in _said("user", prompt):
        content = message.get("content") or []
        if message["role"] != "system":
            parts = [{"text": content}] if isinstance(content, str) else content
            texts += [part["text"] for part in parts if part.get("text")]
    return "\n".join(texts)
