"""Compares one host with several, and Tandem with its peers."""
