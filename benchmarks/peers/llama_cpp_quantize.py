"""Quantises as llama-quantize does with no importance matrix: llama_cpp_quantize FROM TO TYPE"""

import sys

import llama_cpp as llama


def main(source: str, target: str, kind: str) -> None:
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(source.encode(), target.encode(), options):
        sys.exit(f"llama.cpp could not quantise {source}")


if __name__ == "__main__":
    main(*sys.argv[1:])
