"""The rows and states that the cache keeps itself. They carry out plans, and know no sequence."""
