"""Holds every form in the backends' tables to the runtimes that people really have."""
