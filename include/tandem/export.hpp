#pragma once

/// Marks the symbols that the shared libraries export. All others are hidden.
#define TANDEM_API __attribute__((visibility("default")))
