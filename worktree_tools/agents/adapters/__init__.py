"""Adapters translate each agent's hook protocol. They make no decisions."""
