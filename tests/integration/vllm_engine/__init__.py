"""vLLM's real schedulers around a pretend model. Importing these modules imports vLLM."""
