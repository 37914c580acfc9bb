"""Replay in tensors. Nothing here waits for the device, except to count, save or load."""
