"""4-bit weights against llama.cpp's."""
