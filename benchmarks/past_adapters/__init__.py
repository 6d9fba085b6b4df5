"""The oracle's adapters, fitted to the interfaces of old releases. None knows of a fault."""
