"""Readers that turn files and arrays into tables of raw cells."""
