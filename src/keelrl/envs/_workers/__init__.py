"""Environments in worker processes.

`pool` is the batch that the caller sees, `worker` is what runs inside each process, and `memory`
holds the arrays that they share.
"""
