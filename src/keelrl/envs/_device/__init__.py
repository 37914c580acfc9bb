"""Simulators that give tensors. These modules import torch, so each is imported when it is used."""
