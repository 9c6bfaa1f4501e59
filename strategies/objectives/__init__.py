"""Objectives that workers evaluate, which map flat weight vectors to losses."""
