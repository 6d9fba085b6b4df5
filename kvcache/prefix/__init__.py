"""What is cached for later prompts: the tree of prefixes, and the checkpoints along them."""
