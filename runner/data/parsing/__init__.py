"""Parsers that turn raw cells into numbers, dates and labels."""
