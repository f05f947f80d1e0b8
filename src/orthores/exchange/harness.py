"""A language model under EleutherAI's lm-evaluation-harness. Importing this needs that extra."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from orthores.errors import InputError, one_line
from orthores.exchange.greedy import GreedyDecoder
from orthores.exchange.text_model import TextModel
from orthores.scores import Score
from orthores.storage.evaluations import Finding
from orthores.storage.files import checksum

ANSWER_BITS = "answer_bits_per_byte"


class HarnessModel(LM):
    """Asks nothing of a network but its logits, so it serves under every rule."""

    def __init__(self, model: TextModel, batch_size: int) -> None:
        super().__init__()
        self.model, self.batch_size = model, batch_size
        self.was_cut: dict[str, list[bool]] = defaultdict(list)  # each prompt, by its task

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        pairs = []
        for request in requests:
            question, answer = request.args
            # As in the harness's own models, a space before the answer is a part of it.
            given = self.model.prompt(question.rstrip())
            skipped = len(self.model.encode(question.rstrip()))
            whole = self.model.encode(question + answer)
            if answer and len(whole) <= skipped:  # the answer has merged into the last token
                given, skipped = given[: len(given) - skipped] + whole[:-1], len(whole) - 1
            pairs.append((given or self.model.prompt(""), whole[skipped:]))
            length = sum(map(len, pairs[-1])) - 1  # the last token is not read
            self.was_cut[request.task_name].append(length > self.model.context)
        # An answer that the context cannot hold is scored in parts, each after half a window.
        return self._score(pairs, max(1, self.model.context // 2))

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        pairs = [(self.model.prompt(""), self.model.encode(r.args[0])) for r in requests]
        return [total for total, _ in self._score(pairs, self.model.context)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts, alike = [""] * len(requests), defaultdict(list)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        decoders = [GreedyDecoder(self.model, requests[i].args[1]) for i, *_ in alike.values()]
        for decoder, indices in zip(decoders, alike.values(), strict=True):
            prompts = {}
            for index in indices:
                ids = self.model.prompt(requests[index].args[0])
                self.was_cut[requests[index].task_name].append(len(ids) > decoder.room)
                prompts[index] = ids[-decoder.room :]
            order = sorted(prompts, key=lambda index: -len(prompts[index]))
            for first in tqdm(range(0, len(order), self.batch_size), "Generating", delay=1):
                batch = order[first : first + self.batch_size]
                found = decoder.continuations([prompts[index] for index in batch])
                for index, text in zip(batch, found, strict=True):
                    texts[index] = text
        return texts

    def _score(
        self, pairs: Sequence[tuple[list[int], list[int]]], stride: int
    ) -> list[tuple[float, bool]]:
        """Each answer's log-probability, and whether each of its tokens was the likeliest."""
        asked = defaultdict(list)  # choices of one token share their window
        for index, (given, answer) in enumerate(pairs):
            step = stride if len(answer) > self.model.context else self.model.context
            ids = given + answer
            for begin in range(len(given), len(ids), step):
                end = min(begin + step, len(ids))
                read = self.model.window(ids[max(0, end - 1 - self.model.context) : end - 1])
                asked[tuple(read)].append((index, ids[begin:end]))
        totals, likeliest = [0.0] * len(pairs), [True] * len(pairs)
        windows = sorted(asked, key=len, reverse=True)  # little padding, and the peak comes first
        for first in tqdm(range(0, len(windows), self.batch_size), "Scoring", delay=1):
            batch = windows[first : first + self.batch_size]
            rows = pad_sequence([torch.tensor(window) for window in batch], batch_first=True)
            unused = min(len(w) - len(targets) for w in batch for _, targets in asked[w])
            logits = self.model.logits(rows, rows.shape[1] - unused)
            for window, row in zip(batch, logits, strict=True):
                for index, targets in asked[window]:
                    scores = row[: len(window) - unused][-len(targets) :].log_softmax(-1)
                    totals[index] += scores[range(len(targets)), targets].sum().item()
                    likeliest[index] &= scores.argmax(-1).tolist() == targets
        if any(map(math.isnan, totals)):  # the harness would take the first choice
            raise InputError("the model's logits are not finite")
        return list(zip(totals, likeliest, strict=True))


class _Tasks(TaskManager):
    """Keeps the tasks that the harness loads, since only they know their right answers."""

    def load(self, names: Any) -> Any:
        try:
            self.loaded = super().load(names)
        except Exception as error:  # the harness, datasets and the hub client have their own
            raise InputError(f"--tasks: cannot load {names}: {one_line(error)}") from error
        return self.loaded


def run_harness(
    model: TextModel, names: list[str], include_path: Path | None, batch_size: int, **options: Any
) -> tuple[dict[str, Any], list[Finding]]:
    """The harness's results, with the right answers' bits per byte, and what a run keeps."""
    # Listing the harness's own thousands of tasks takes a while.
    manager = _Tasks(include_path=include_path, include_defaults=False)
    if not set(names) <= set(manager.all_tasks) or manager.all_groups:
        manager = _Tasks(include_path=include_path)
    wrapper = HarnessModel(model, batch_size)
    results = simple_evaluate(
        wrapper,
        tasks=names,
        task_manager=manager,
        batch_size=batch_size,
        device=str(model.device),
        **options,
    )
    results["share_of_cut_prompts"] = {
        name: sum(cuts) / len(cuts) for name, cuts in wrapper.was_cut.items() if any(cuts)
    }
    asked = {}
    for name, samples in results.pop("samples").items():
        asked[name] = [(sample["arguments"], sample["target"]) for sample in samples]
        task = manager.loaded["tasks"][name]
        answers = [_right_answer(task, sample) for sample in samples]
        if answers and None not in answers:
            nats, size = map(sum, zip(*answers, strict=True))
            results["results"][name][f"{ANSWER_BITS},none"] = nats / (math.log(2) * size)
            results["higher_is_better"][name][ANSWER_BITS] = False
    # A group's scores are of all the tasks together.
    return results, [_finding(results, n, asked.get(n, asked)) for n in results["results"]]


def _finding(results: dict[str, Any], name: str, asked: object) -> Finding:
    better, scores, values = results["higher_is_better"].get(name, {}), [], {}
    for key, value in results["results"][name].items():
        metric, _, variant = key.partition(",")
        if better.get(metric) is not None and isinstance(value, int | float):
            label = metric if variant == "none" else f"{metric} ({variant})"
            word = re.sub(r"\W+|^(?=\d)", "_", label)
            scores.append(Score(word, "max" if better[metric] else "min", label=label))
            values[word] = float(value)
    return Finding(name, {"validation": checksum(repr(asked).encode())}, tuple(scores), values)


def _right_answer(task: Any, sample: dict[str, Any]) -> Any:
    """Its nats and its bytes. None unless it is a single one whose likelihood was asked for."""
    gold: Any = 0
    if task.OUTPUT_TYPE == "multiple_choice":
        choices = task.doc_to_choice(sample["doc"])
        gold = task.doc_to_text(sample["doc"]) if task.multiple_input else sample["target"]
        if isinstance(gold, str) and gold in choices:
            gold = choices.index(gold)
        if gold not in range(len(choices)):
            return None
    elif task.OUTPUT_TYPE != "loglikelihood":
        return None
    question, answer = sample["arguments"][gold]
    scored = (question + answer).removeprefix(question.rstrip())
    return -sample["resps"][gold][0][0], len(scored.encode())
