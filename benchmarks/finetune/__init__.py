"""The `finetune` recipe on a real model: its speed beside TRL, and what a short LoRA run leaves."""
