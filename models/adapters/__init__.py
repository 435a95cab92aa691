"""LoRA adapters: PEFT's files, the layers that they change, and their places on a shard."""
