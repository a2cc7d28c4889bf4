"""Fine-tunes on packed rows with TRL: `torchrun --nproc-per-node=2 train_trl.py MODEL DATA OUT`.

The column `input_ids` of DATA holds documents that the model's tokenizer has encoded.
"""

import argparse

import torch
import trl

import shmstream


class Trainer(shmstream.TrainerMixin, trl.SFTTrainer):
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory, or a name on the Hub")
    parser.add_argument("data")
    parser.add_argument("out", help="a directory for checkpoints")
    parser.add_argument("--row", type=int, default=2048, help="the tokens in a packed row")
    arguments = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    settings = trl.SFTConfig(
        arguments.out,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        use_cpu=not has_gpu,
        bf16=has_gpu,
    )
    dataset = shmstream.StreamingDataset(arguments.data, shuffle=True, pack=arguments.row)
    Trainer(arguments.model, settings, train_dataset=dataset).train()


if __name__ == "__main__":
    main()
