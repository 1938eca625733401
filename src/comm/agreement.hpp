#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "comm/control.hpp"

namespace tandem {

struct Setting {
  std::string name;
  std::string value;  // on one line
};

/// Refuses, on every rank, with the first setting that differs between two of them and both of its
/// values. A rank that lacks a setting has no say in it. Collective.
void require_agreement(Control& control, const std::vector<Setting>& settings,
                       std::string_view remedy);

}  // namespace tandem
