"""transformers' Trainer on a tiny GPT-2. Run it with torchrun --nproc_per_node=2, or with python."""

import argparse
import random
import string

import torch
from transformers import (
    DataCollatorForLanguageModeling,
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Tokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import loader_workers


class Sentences(torch.utils.data.Dataset):
    """Random words, drawn and tokenized in the workers."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __len__(self):
        return 128

    def __getitem__(self, index):
        return self.tokenizer("-".join(random.choices(["coal", "fire", "steam"], k=2 + index % 5)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/transformers")
    parser.add_argument("--resume", help="a checkpoint's folder")
    args = parser.parse_args()

    loader_workers.use_in_accelerate()  # the only change: the Trainer now builds Stoker's loaders

    set_seed(0)
    vocabulary = {token: n for n, token in enumerate(["<|endoftext|>", "-", *string.ascii_lowercase])}
    tokenizer = GPT2Tokenizer(vocab=vocabulary, merges=[], pad_token="<|endoftext|>")
    config = GPT2Config(
        vocab_size=len(vocabulary), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    trainer = Trainer(
        GPT2LMHeadModel(config),
        TrainingArguments(
            args.out,
            num_train_epochs=2,
            learning_rate=0.01,
            dataloader_num_workers=2,
            save_steps=10,
            logging_steps=4,
            use_cpu=not torch.cuda.is_available(),
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=Sentences(tokenizer),
    )
    trainer.train(args.resume)
