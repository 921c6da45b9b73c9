"""The convert command."""
