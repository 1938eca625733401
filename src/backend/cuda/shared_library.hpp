#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

/// A library loaded at run time, so that a CUDA build starts where cuBLAS and NCCL are absent.
/// It is never unloaded, as both keep threads and exit handlers: its functions outlive this object.
class SharedLibrary {
 public:
  /// Loads the first of `sonames` that the system has, or else looks for `sonames[0]` in CUDA
  /// toolkits and pip's packages. Otherwise throws a device error that ends with `remedy`.
  SharedLibrary(const std::vector<std::string>& sonames, std::string_view remedy);

  /// The function `symbol`, as in `get<decltype(ncclAllReduce)>("ncclAllReduce")`. Throws a device
  /// error if the library lacks it.
  template <typename Function>
  Function* get(const char* symbol) const {
    return reinterpret_cast<Function*>(address_of(symbol));
  }

 private:
  void* address_of(const char* symbol) const;

  std::string soname_;
  std::string remedy_;
  void* handle_ = nullptr;
};

}  // namespace tandem
