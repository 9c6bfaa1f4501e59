"""Encoders that turn parsed values into network inputs and targets."""
