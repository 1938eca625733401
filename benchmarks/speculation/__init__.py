"""Drafts and int8 all-reduces, on trained models."""
