"""Trains a tiny Llama: `torchrun --nproc-per-node=2 train_transformers.py DATA OUT`.

DATA has the splits `train` and `val`, whose column `input_ids` holds documents of byte values.
"""

import argparse

import torch
import transformers

import shmstream


class Trainer(shmstream.TrainerMixin, transformers.Trainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", help="a directory for checkpoints")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    settings = transformers.TrainingArguments(
        arguments.out, num_train_epochs=2, use_cpu=not torch.cuda.is_available()
    )
    trainer = Trainer(
        transformers.LlamaForCausalLM(config),
        settings,
        # The datasets have lengths, so the Trainer needs no max_steps.
        train_dataset=shmstream.StreamingDataset(
            arguments.data, split="train", shuffle=True, ragged="pad"
        ),
        eval_dataset=shmstream.StreamingDataset(arguments.data, split="val", max_tokens=4096),
    )
    trainer.train(resume_from_checkpoint=arguments.resume)
    trainer.evaluate()


if __name__ == "__main__":
    main()
