"""Replicas that hand streams to one another. docs/fleet.md describes the protocol."""
