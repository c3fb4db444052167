"""Imports: their lifecycle, their ledger, and the pruning that a whole one allows."""
