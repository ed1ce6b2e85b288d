"""From text to packed batches: sources, tokenizer, token store, packer."""
