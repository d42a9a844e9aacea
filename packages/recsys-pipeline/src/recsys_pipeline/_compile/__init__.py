"""Compiling the dense layers."""
