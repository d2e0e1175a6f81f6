"""A tiny language model that learns to answer "next 3 =", and TRL's trainers for it.

Run as a script, it forks into two ranks, which so share the slow import.
"""

import asyncio
import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
)

import rlbus
from rlbus.adapters.trl import attach

WORDS = ["<pad>", "<eos>", "next", "=", *"012345"]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    made.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return made


def model(cls=LlamaForCausalLM):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_labels": 1}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return cls(LlamaConfig(num_attention_heads=1, **sizes, **tokens))


def reward_model():
    return model(LlamaForSequenceClassification)


def correct(completions, answer, **_):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [float(right in text.split()) for text, right in zip(texts, answer, strict=True)]


async def judge(completion_ids, **_):
    await asyncio.sleep(0)
    return [None if ids[0] % 3 == 0 else ids[0] / 10 for ids in completion_ids]


def dataset(chat=False, **columns):
    prompts = [f"next {number} =" for number in range(4)]
    if chat:
        system = {"role": "system", "content": "0"}
        prompts = [[system, {"role": "user", "content": prompt}] for prompt in prompts]
    return Dataset.from_dict({"prompt": prompts, "answer": [*"1234"], **columns})


def trainer(folder, rewards=correct, kind="GRPO", data=None, given=None, **options):
    usual = {
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 3,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "learning_rate": 0.01,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "beta": 0.0,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return getattr(trl, f"{kind}Trainer")(
        model=model(),
        reward_funcs=rewards,
        args=getattr(trl, f"{kind}Config")(str(folder / "trl"), **usual | options),
        train_dataset=data or dataset(),
        eval_dataset=data or dataset(),
        processing_class=tokenizer(),
        **given or {},
    )


def handlers(folder, window=100):
    transcripts = rlbus.Transcripts(folder / "rollouts.jsonl")
    return [rlbus.Metrics(window), rlbus.Groups(), transcripts]


def logs(trainer, key="loss"):
    return [log for log in trainer.state.log_history if key in log]


def be_a_rank(rank, folder):
    """Each rank has 6 of a batch's 12 completions, so the second group of 4 straddles them."""
    results = []
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    sizes = {"per_device_train_batch_size": 6, "per_device_eval_batch_size": 2}
    for resume in (None, True):
        ours = trainer(folder, eval_strategy="steps", eval_steps=4, max_steps=4, **sizes)
        with rlbus.Bus() as bus:
            for handler in (*handlers(folder, 12), rlbus.Trace(folder / "trace.jsonl")):
                bus.add(handler)
            bus.subscribe(rlbus.TrainResult, lambda e: results.append(e.result), source="train")
            if rank == 1 and not resume:
                bus.add(rlbus.StopAfter(iterations=2))
            with attach(bus, ours):
                ours.train(resume_from_checkpoint=resume)
        torch.distributed.barrier()
    outcome = {"results": results, "logs": ours.state.log_history, "steps": bus.clock.steps}
    (folder / f"rank-{rank}.json").write_text(json.dumps(outcome))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=be_a_rank, args=(r, Path(sys.argv[1])), daemon=True) for r in range(2)]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join(240)
    sys.exit(any(one.exitcode != 0 for one in ranks))
