"""The mixin for the Transformers Trainer and TRL's SFTTrainer."""
