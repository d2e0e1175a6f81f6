"""TRL's GRPO teaches a tiny language model to answer "next 3 =" with 4. Nothing is downloaded.

python examples/trl_grpo.py
rlbus rollouts runs/trl_grpo --task "next 3 =" --best 1 --worst 1
"""

import argparse

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

import rlbus
from rlbus.adapters.trl import attach

WORDS = ["<pad>", "<eos>", "next", "=", *"012345"]


def correct(completions, answer, **_):
    return [float(right in text.split()) for text, right in zip(completions, answer, strict=True)]


def make_trainer(folder):
    set_seed(0)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    model = LlamaConfig(vocab_size=len(WORDS), num_attention_heads=2, eos_token_id=1, **sizes)
    tasks = [{"prompt": f"next {number} =", "answer": str(number + 1)} for number in range(4)]
    settings = GRPOConfig(
        output_dir=folder,
        max_steps=60,
        per_device_train_batch_size=64,
        num_generations=16,
        max_completion_length=2,
        learning_rate=0.005,
        activation_checkpointing=False,
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    return GRPOTrainer(
        LlamaForCausalLM(model),
        reward_funcs=correct,
        args=settings,
        train_dataset=Dataset.from_list(tasks),
        processing_class=tokenizer,
    )


def main(out):
    trainer = make_trainer(f"{out}/trl")
    handlers = [rlbus.Groups(), rlbus.Transcripts(f"{out}/rollouts.jsonl")]
    with rlbus.run(out, handlers=handlers) as bus, attach(bus, trainer):
        trainer.train(resume_from_checkpoint=get_last_checkpoint(f"{out}/trl"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/trl_grpo")
    main(parser.parse_args().out)
