"""Trains a tiny GPT-2 on bytes: `torchrun --nproc-per-node=2 train_transformers.py DATA OUT`."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from shmstream import StreamingDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out", help="a directory for checkpoints")
    parser.add_argument("--column", default="text", help="an array of byte values, of one length")
    arguments = parser.parse_args()

    def to_inputs(sample):
        text = torch.from_numpy(sample[arguments.column]).long()
        return {"input_ids": text, "labels": text}

    # The dataset has a length, so the Trainer needs no max_steps.
    dataset = StreamingDataset(arguments.data, shuffle=True, transform=to_inputs)
    config = GPT2Config(
        vocab_size=256, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    settings = TrainingArguments(
        arguments.out, num_train_epochs=2, use_cpu=not torch.cuda.is_available()
    )
    Trainer(GPT2LMHeadModel(config), settings, train_dataset=dataset).train()


if __name__ == "__main__":
    main()
