#pragma once

// KV pages on their way through shared memory and the tensor cores, for prefill and decode alike.

#include "kernels/cuda/kv_pages.cuh"
#include "kernels/cuda/online_softmax.cuh"
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/tiles.cuh"

namespace tandem::cuda {

static_assert(kPageTokens == kSquare && kKeyRun == kRunValues);

/// What sm_86, sm_89 and sm_120 allow a block.
inline constexpr size_t kSharedLimit = size_t{99} << 10;

inline bool is_aligned(TensorView view) {
  return starts_a_run(view.data) && view.stride_bytes() % kRunAlignment == 0;
}

template <typename T>
struct AttentionArguments {
  Batch batch;
  Rows<const T> queries;
  const int32_t* first_query;  // as in HeadGroups
  KvPages<T> cache;
  float scale;  // times log2(e)
  Rows<T> out;
};

/// One KV head of one page.
template <typename T, int kDim>
struct PageTile {
  using Value = T;
  static constexpr int kKeyDim = kDim;

  ColumnTile<T, kPageTokens, kDim> keys;
  SwizzledTile<T, kPageTokens, kDim> values;
};

/// Lets a team of `kTeam` neighbouring threads fetch every `kStep`-th page of a context.
template <typename T, int kDim, int kTeam, int kStep>
class PageFetcher {
 public:
  /// `pages` lists the context's pages. It has `length` tokens, and at least one.
  __device__ PageFetcher(const KvPages<T>& cache, int kv_head, const int32_t* pages, int length,
                         int first_page)
      : cache_(cache), kv_head_(kv_head), pages_(pages), length_(length), index_(first_page) {
    look_up();
  }

  /// Starts to copy the next page. Slots past the context's end are not read and become zeros, as
  /// a weight of zero would not hide a stale NaN.
  __device__ void fetch(PageTile<T, kDim>& tile) {
    cache_.float8 ? fetch_codes(tile) : fetch_values(tile);
    index_ += kStep;
    look_up();
  }

  /// Follows this thread's wait for a fetch, and precedes the barrier that shows it to others.
  __device__ void finish(PageTile<T, kDim>& tile) const {
    if (!cache_.float8) return;
    const auto token = static_cast<int>(threadIdx.x % kPageTokens);
    const uint32_t key_scale = scale_pair_in(tile.keys.at(token, first_run() + 1), 0);
    const uint32_t value_scale = scale_pair_in(tile.keys.at(token, first_run() + 1), 1);
#pragma unroll 1
    for (int run = first_run(); run < kDim / kRunValues; run += kRunStep) {
      dequantize_in_place(key_scale, tile.keys.at(token, run), tile.keys.at(token, run + 1));
      dequantize_in_place(value_scale, tile.values.at(token, run), tile.values.at(token, run + 1));
    }
  }

 private:
  // A thread takes the codes of one token: those of every kRunStep-th run, and of the run after it.
  static constexpr int kRunStep = 2 * kTeam / kPageTokens;
  __device__ static int first_run() {
    return 2 * static_cast<int>(threadIdx.x % kTeam / kPageTokens);
  }

  __device__ void fetch_codes(PageTile<T, kDim>& tile) const {
    const auto token = static_cast<int>(threadIdx.x % kPageTokens);
    const bool wanted = index_ * kPageTokens + token < length_;
    const Float8Token<T> from = cache_.codes(page_, kv_head_, token);
    const Float8* keys = &from.code(first_run() * kRunValues);
#pragma unroll 1
    for (int skip = 0; skip < kDim / kRunValues; skip += kRunStep) {
      const Float8* codes = keys + skip * kRunValues * kPageTokens;
      ptx::copy_async(&tile.keys.at(token, first_run() + skip), codes, wanted);
      ptx::copy_async(&tile.values.at(token, first_run() + skip), codes + kDim * kPageTokens,
                      wanted);
    }
    ptx::copy_word_async(&tile.keys.at(token, first_run() + 1), from.scales(), wanted);
  }

  __device__ void fetch_values(PageTile<T, kDim>& tile) const {
    constexpr int kRowRuns = kDim / kRunValues;
    constexpr int kRuns = kPageTokens * kRowRuns;
    const auto* keys = reinterpret_cast<const ValueRun<T>*>(cache_.keys_of(page_, kv_head_));
    const ValueRun<T>* values = keys + kRuns;
    const int tokens = length_ - index_ * kPageTokens;
    const auto member = static_cast<int>(threadIdx.x % kTeam);
    // With heads of 256, no registers are left to keep every address in.
#pragma unroll(kDim > 128 ? 2 : kRuns / kTeam)
    for (int first = 0; first < kRuns; first += kTeam) {
      const int i = first + member;
      const int key_token = member % kPageTokens;
      const int value_token = first / kRowRuns + member / kRowRuns;
      ptx::copy_async(&tile.keys.at(key_token, i / kPageTokens), keys + i, key_token < tokens);
      ptx::copy_async(&tile.values.at(value_token, member % kRowRuns), values + i,
                      value_token < tokens);
    }
  }

  /// Runs a fetch ahead, so that no copy waits for the page table.
  __device__ void look_up() { page_ = pages_[min(index_, (length_ - 1) / kPageTokens)]; }

  KvPages<T> cache_;
  int kv_head_;
  const int32_t* pages_;
  int length_;
  int index_;
  int32_t page_ = 0;
};

/// scores += queries · keys, for `kBands` bands of 16 rows, which share each load of a key.
/// `query(band, k)` gives the LeftSquare that starts at column k.
template <typename Page, int kBands, int kPages, typename Query>
__device__ void score_pages(Query query, Page* pages, AccSquare (&scores)[kBands][kPages]) {
#pragma unroll
  for (int k = 0; k < Page::kKeyDim; k += kSquare) {
    LeftSquare queries[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) queries[band] = query(band, k);
#pragma unroll
    for (int page = 0; page < kPages; ++page) {
      const RightSquare keys = load_right(pages[page].keys, 0, k);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_add<typename Page::Value>(queries[band], keys, scores[band][page]);
      }
    }
  }
}

/// Takes masked scores into each band's softmax, and adds the values that they weigh.
template <typename Page, int kDim, int kBands, int kPages>
__device__ void absorb_pages(AccSquare (&scores)[kBands][kPages], Page* pages,
                             OnlineSoftmax<kDim> (&softmax)[kBands]) {
  using T = typename Page::Value;
#pragma unroll
  for (int band = 0; band < kBands; ++band) softmax[band].weigh(scores[band]);
#pragma unroll
  for (int page = 0; page < kPages; ++page) {
    LeftSquare weights[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) weights[band] = round_square<T>(scores[band][page]);
#pragma unroll
    for (int n = 0; n < kDim; n += kSquare) {
      const RightSquare values = load_right_transposed(pages[page].values, 0, n);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_add<T>(weights[band], values, softmax[band].acc[n / kSquare]);
      }
    }
  }
}

}  // namespace tandem::cuda
