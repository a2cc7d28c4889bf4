"""What each of two ranks does for test_transformers.py. It is one launch, as imports are slow."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
import trl
from training import watch_example

from shmstream import Pack, StreamingDataLoader, StreamingDataset, TrainerMixin
from shmstream.errors import ConfigError

EXAMPLES = Path(__file__).parents[1] / "examples"
BATCHING = {"pad": {"ragged": "pad"}, "max_tokens": {"max_tokens": 24}, "pack": {"pack": 8}}
QUIET = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_strategy": "no"}


class Recording:
    """Keeps the model's inputs."""

    def compute_loss(self, model, inputs, *arguments, **options):
        if model.training:
            self.seen.append({name: torch.as_tensor(v).tolist() for name, v in inputs.items()})
        return super().compute_loss(model, inputs, *arguments, **options)


class Plain(Recording, transformers.Trainer):
    pass


class Mixed(TrainerMixin, Plain):
    pass


class Tuning(TrainerMixin, Recording, trl.SFTTrainer):
    pass


class OwnLoader(Plain):
    def get_train_dataloader(self):
        options = {"num_workers": 1, "batch_transform": first_two_tokens}
        return StreamingDataLoader(self.train_dataset, 3, **options)


def first_two_tokens(batch):
    return dict.fromkeys(("input_ids", "labels"), batch["input_ids"][:, :2].long())


def padded(samples):
    rows = [torch.from_numpy(sample["input_ids"]).long() for sample in samples]
    return dict.fromkeys(("input_ids", "labels"), torch.nn.utils.rnn.pad_sequence(rows, True))


def model(kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return kind(transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes, **options))


def tokenizer():
    words = tokenizers.models.WordLevel({str(n): n for n in range(256)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="255", eos_token="254"
    )


def build(kind, out, dataset, collate=None, network=None, **settings):
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 3}
    settings = QUIET | sizes | {"num_train_epochs": 2} | settings
    if kind is Tuning:
        args = trl.SFTConfig(str(out), bf16=False, gradient_checkpointing=False, **settings)
    else:
        args = transformers.TrainingArguments(str(out), **settings)
    trainer = kind(network or model(), args, collate, dataset, processing_class=tokenizer())
    trainer.seen = []
    return trainer


def train_and_resume(kind, out, dataset, steps=(2, 10), **options):
    """The batches and weights of a whole run, and of runs from its checkpoints at those steps."""
    runs = {}
    for step in (0, *steps):
        saving = {"save_strategy": "no"} if step else {"save_steps": 2}
        trainer = build(kind, out, dataset(), **saving, **options)
        trainer.train(str(out / f"checkpoint-{step}") if step else None)
        weights = sum(each.double().sum().item() for each in trainer.model.parameters())
        runs[step] = {"seen": trainer.seen, "weights": weights}
    return runs


def predict(trainer, dataset):
    trainer.compute_metrics = lambda result: {"rows": len(result.label_ids)}
    output = trainer.predict(dataset)
    return {"labels": output.label_ids.tolist(), "metrics": output.metrics}


def leak_between_documents(trainer):
    """How far the logits of a packed batch are from those of its documents, one by one."""
    batch = next(iter(trainer.get_train_dataloader()))
    documents = batch["input_ids"].split(batch["cu_seq_lens_q"].diff().tolist(), dim=1)
    alone = torch.cat([trainer.model(each).logits for each in documents], dim=1)
    return (trainer.model(**batch).logits - alone).abs().max().item()


def classify(root, out):
    """Evaluation in which every sample has a loss of its own, which one process can check."""
    network = model(transformers.LlamaForSequenceClassification, pad_token_id=255)
    dataset, results = StreamingDataset(root / "labelled", ragged="pad"), {}
    samples = [dataset[n] for n in range(dataset.size)]
    losses = [
        network(
            torch.from_numpy(each["input_ids"]).long()[None], labels=torch.tensor([each["label"]])
        ).loss.item()
        for each in samples
    ]
    trainer = build(Mixed, out, dataset, network=network)
    for count in (1, 7, 8):
        results[count] = [
            trainer.evaluate(dataset.subset(range(count)))["eval_loss"],
            sum(losses[:count]) / count,
        ]
    steps = []
    trainer.args.batch_eval_metrics = True
    trainer.compute_metrics = lambda result, compute_result: (
        steps.append([len(result.label_ids), compute_result]) or {}
    )
    trainer.evaluate(dataset.subset(range(7)))
    return {"losses": results, "steps": steps}


def refusal(kind, out, dataset, **settings):
    try:
        build(kind, out, dataset, **settings).get_train_dataloader()
    except ConfigError as error:
        return str(error)


def main(root):
    def documents(split="train", **options):
        return StreamingDataset(root, split=split, shuffle=True, **options)

    results = {}
    for kind in (Mixed, Tuning):
        for name, batching in BATCHING.items():
            out, found = root / f"{kind.__name__}-{name}", {}
            found["runs"] = train_and_resume(kind, out, lambda b=batching: documents(**b))
            trainer = build(kind, out, documents(**batching))
            found["predicted"] = predict(trainer, documents("val", **batching))
            found["evaluated"] = trainer.evaluate(documents("val", **batching))
            next(iter(loader := trainer.get_train_dataloader()))
            found["stats"] = loader.stats()
            found["leak"] = leak_between_documents(trainer) if name == "pack" else 0
            results[f"{kind.__name__} {name}"] = found

    undispatched = {"accelerator_config": {"dispatch_batches": False}}
    cut = {
        "transform": lambda sample: dict.fromkeys(
            ("input_ids", "labels"), sample["input_ids"][:2].tolist()
        )
    }
    results["resumed"] = {
        "own loader": train_and_resume(OwnLoader, root / "own", lambda: documents(ragged="pad")),
        "own collator": train_and_resume(
            Mixed, root / "collator", documents, (10,), collate=padded
        ),
        "undispatched": train_and_resume(
            Plain, root / "stock", documents, collate=padded, **undispatched
        ),
        "dispatched": train_and_resume(Plain, root / "dispatched", lambda: documents(**cut)),
        "accumulating": train_and_resume(
            Mixed,
            root / "accumulating",
            lambda: documents(ragged="pad"),
            (2, 4, 6),
            gradient_accumulation_steps=2,
        ),
        "endless": train_and_resume(
            Mixed,
            root / "endless",
            lambda: documents(pack=8, epoch_size=float("inf")),
            (10,),
            max_steps=14,
        ),
    }
    masked = {"pack": 8, "length_column": "input_ids"}
    results["refused"] = {
        "omit next_token": refusal(Mixed, out, documents(pack=Pack(8, next_token=True))),
        "among 1 ranks": refusal(Mixed, out, documents(rank=0, world_size=1)),
        "leave out the column 'labels'": refusal(Mixed, out, documents("masked", **masked)),
        "TRL's packing": refusal(Tuning, out, documents(ragged="pad"), packing=True),
        "TRL's padding_free": refusal(
            Tuning, out, documents(ragged="pad"), padding_free=True, max_length=None
        ),
    }
    results["classified"] = classify(root, root / "classifier")

    rank = torch.distributed.get_rank()
    (root / f"rank{rank}.json").write_text(json.dumps(results))
    model().save_pretrained(root / "model")
    if rank == 0:
        tokenizer().save_pretrained(root / "model")
    torch.distributed.barrier()
    for name, arguments in {
        "transformers": [root, root / "out"],
        "trl": [root / "model", root / "train", root / "out", "--row=8"],
    }.items():
        command = map(str, [EXAMPLES / f"train_{name}.py", *arguments])
        watch_example(root / name, *command, whole=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
