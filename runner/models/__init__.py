"""Trained models: prediction, evaluation, serialisation and export."""
