"""Pictures of a live cache. Drawing one changes nothing."""
