// cuBLAS, as far as Tandem uses it.

#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/libraries/elements.hpp"
#include "tests/emulator/libraries/exports.hpp"
#include "tests/emulator/machine.hpp"
#include "tests/emulator/runtime/handles.hpp"

struct cublasContext {
  int device = 0;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

namespace tandem::emulator {
namespace {

/// Column-major: element (row, column) is at `row + column * leading`.
struct Matrix {
  const char* name;
  const void* data;
  cudaDataType type;
  int rows;
  int columns;
  int leading;

  const std::byte* at(size_t row, size_t column) const {
    return static_cast<const std::byte*>(data) + (row + column * leading) * bytes_of(type);
  }

  size_t bytes() const { return rows == 0 || columns == 0 ? 0 : at(rows, columns - 1) - at(0, 0); }

  void read_row(size_t row, float* target) const {
    widen(at(row, 0), type, leading, columns, target);
  }

  void read_column(size_t column, float* target) const {
    widen(at(0, column), type, 1, rows, target);
  }

  /// Whether they share an element. Two blocks of one array may interleave, as BLAS allows.
  bool overlaps(const Matrix& other) const {
    if (rows == 0 || other.rows == 0) return false;
    for (int mine = 0, theirs = 0; mine < columns && theirs < other.columns;) {
      if (at(rows, mine) <= other.at(0, theirs)) {
        ++mine;
      } else if (other.at(other.rows, theirs) <= at(0, mine)) {
        ++theirs;
      } else {
        return true;
      }
    }
    return false;
  }
};

float dot(const float* a, const float* b, size_t count) {
  std::array<float, 8> sums{};  // independent, so that the compiler may use vectors
  size_t i = 0;
  for (; i + sums.size() <= count; i += sums.size()) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += a[i + lane] * b[i + lane];
  }
  float total = std::accumulate(sums.begin(), sums.end(), 0.0F);
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

/// C = alpha op(A) op(B) + beta C.
struct Gemm {
  Matrix a, b, c;
  bool transpose_a, transpose_b;
  float alpha, beta;

  void run() const {
    const size_t m = c.rows;
    const size_t n = c.columns;
    const size_t k = transpose_a ? a.rows : a.columns;
    std::vector<float> columns_of_b(n * k);
    for (size_t j = 0; j < n; ++j) {
      float* column = columns_of_b.data() + j * k;
      transpose_b ? b.read_row(j, column) : b.read_column(j, column);
    }
    std::vector<float> row_of_a(k);
    for (size_t i = 0; i < m; ++i) {
      transpose_a ? a.read_column(i, row_of_a.data()) : a.read_row(i, row_of_a.data());
      for (size_t j = 0; j < n; ++j) {
        float old = 0;  // with a beta of zero, C may hold NaN
        if (beta != 0) widen(c.at(i, j), c.type, 1, 1, &old);
        const float sum = alpha * dot(row_of_a.data(), columns_of_b.data() + j * k, k) + beta * old;
        narrow(&sum, 1, c.type, const_cast<std::byte*>(c.at(i, j)));
      }
    }
  }
};

cublasStatus_t check_types(cudaDataType a, cudaDataType b, cudaDataType c,
                           cublasComputeType_t compute) {
  const bool known = a == CUDA_R_32F || a == CUDA_R_16F || a == CUDA_R_16BF;
  if (known && a == b && (c == a || c == CUDA_R_32F) && compute == CUBLAS_COMPUTE_32F) {
    return CUBLAS_STATUS_SUCCESS;
  }
  return reject(CUBLAS_STATUS_NOT_SUPPORTED,
                "cublasGemmEx needs CUBLAS_COMPUTE_32F, A and B of one type, and C of that type or "
                "CUDA_R_32F");
}

cublasStatus_t check_shape(const Matrix& matrix) {
  if (matrix.rows < 0 || matrix.columns < 0 || matrix.leading < std::max(1, matrix.rows)) {
    return reject(CUBLAS_STATUS_INVALID_VALUE,
                  "{} has {} rows, {} columns and a leading dimension of {}", matrix.name,
                  matrix.rows, matrix.columns, matrix.leading);
  }
  if (reinterpret_cast<uintptr_t>(matrix.data) % bytes_of(matrix.type) != 0) {
    return reject(CUBLAS_STATUS_INVALID_VALUE, "{} is misaligned", matrix.name);
  }
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t enqueue(const cublasContext& context, const Gemm& gemm) {
  const Driver driver;
  const std::shared_ptr<Stream> stream = stream_for("cublasGemmEx", driver, context.stream);
  if (stream == nullptr) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (context.device != stream->device) {
    return reject(CUBLAS_STATUS_EXECUTION_FAILED,
                  "a cuBLAS handle of device {} is used on device {}", context.device,
                  stream->device);
  }
  for (const Matrix& matrix : {gemm.a, gemm.b, gemm.c}) {
    driver->memory.require_reachable(matrix.name, matrix.data, matrix.bytes(), context.device);
  }
  driver->memory.require_reachable("the cuBLAS workspace", context.workspace,
                                   context.workspace_bytes, context.device);
  if (gemm.c.overlaps(gemm.a) || gemm.c.overlaps(gemm.b)) {
    fault("matrix C of cublasGemmEx overlaps an input");
  }
  if (stream->capture && context.workspace == nullptr) {
    fault("cublasGemmEx would allocate during a stream capture; give it a workspace");
  }
  ++driver->tally.launches;
  driver->tally.cublas_multiply_adds += int64_t{gemm.a.rows} * gemm.a.columns * gemm.c.columns;
  driver->streams.submit(stream, [gemm] {
    gemm.run();
    return true;
  });
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t gemm_ex(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                       int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                       const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                       cudaDataType c_type, int ldc, cublasComputeType_t compute,
                       cublasGemmAlgo_t) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (const cublasStatus_t status = check_types(a_type, b_type, c_type, compute)) return status;
  const bool ta = op_a != CUBLAS_OP_N;
  const bool tb = op_b != CUBLAS_OP_N;
  const Gemm gemm{{"matrix A of cublasGemmEx", a, a_type, ta ? k : m, ta ? m : k, lda},
                  {"matrix B of cublasGemmEx", b, b_type, tb ? n : k, tb ? k : n, ldb},
                  {"matrix C of cublasGemmEx", c, c_type, m, n, ldc},
                  ta,
                  tb,
                  *static_cast<const float*>(alpha),
                  *static_cast<const float*>(beta)};
  for (const Matrix& matrix : {gemm.a, gemm.b, gemm.c}) {
    if (const cublasStatus_t status = check_shape(matrix)) return status;
  }
  return m == 0 || n == 0 ? CUBLAS_STATUS_SUCCESS : enqueue(*handle, gemm);
}

}  // namespace

const Exports& cublas_exports() {
  static const Exports exports{
      EXPORTED(cublasCreate_v2),
      EXPORTED(cublasDestroy_v2),
      EXPORTED(cublasSetStream_v2),
      EXPORTED(cublasSetWorkspace_v2),
      EXPORTED(cublasSetMathMode),
      EXPORTED(cublasGetStatusString),
      {"cublasGemmEx", reinterpret_cast<void*>(&gemm_ex)},  // the header overloads this name
  };
  return exports;
}

}  // namespace tandem::emulator

using namespace tandem::emulator;

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  if (start_up_status() != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext{Driver::device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  Driver().wait_for_device(handle->device);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (handle->workspace != nullptr) {
    fault("cublasSetStream discards the workspace; set the stream first");
  }
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t bytes) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
    return reject(CUBLAS_STATUS_INVALID_VALUE, "the cuBLAS workspace is not aligned to 256 bytes");
  }
  handle->workspace = workspace;
  handle->workspace_bytes = bytes;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t) {
  // Sums here are always fp32, which every mode allows.
  return handle == nullptr ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "CUBLAS_STATUS_SUCCESS";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "CUBLAS_STATUS_NOT_SUPPORTED";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "CUBLAS_STATUS_EXECUTION_FAILED";
    default:
      return "<unknown>";
  }
}

const char* cublasGetStatusString(cublasStatus_t status) { return cublasGetStatusName(status); }
