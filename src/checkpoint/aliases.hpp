#pragma once

#include <vector>

#include "checkpoint/safetensors.hpp"

namespace tandem {

/// Adds, under the names that publishers use, the tensors that transformers can save otherwise: a
/// base model's, with no "model." before them, and all of a layer's experts fused into two.
void add_published_names(std::vector<StoredTensor>& tensors);

/// A multimodal model's name for a tensor or module, as its text model alone would have it.
std::string without_language_model(std::string name);

}  // namespace tandem
