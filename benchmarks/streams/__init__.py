"""`Shards` beside WebDataset, Hugging Face's `datasets` and LitData."""
