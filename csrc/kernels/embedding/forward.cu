// Forward of embedding: a copy of rows, whatever their dtype.
//
// Tiling:  a thread writes a few aligned vectors of the result. Where rows are not aligned, it puts each together from
//          the two rows that it may span, and rows shorter than a vector are copied by words.
// Memory:  registers only.
#include <cassert>

#include "kernels/common/launch.cuh"
#include "kernels/embedding/cells.cuh"
#include "kernels/embedding/loose_vector.cuh"
#include "kernels/embedding/params.h"

namespace torchweld::embedding {
namespace {

using Word = uint16_t;
constexpr int kWords = kVectorSize<Word>;

// Tokens past the last stand for the last. An id that is no row gives row 0, until the assertion stops the kernel.
template <int kCount>
__device__ __forceinline__ void find_rows(const ForwardParams& params, const int64_t (&tokens)[kCount],
                                          const Word* (&rows)[kCount]) {
  bool all_exist = true;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int64_t id = load(params.ids, min(tokens[i], params.tokens - 1));
    const bool exists = id >= 0 && id < params.rows;
    rows[i] =
        reinterpret_cast<const Word*>(static_cast<const char*>(params.weight) + exists * id * params.stride_bytes);
    all_exist &= exists;
  }
  assert(all_exist && "each id in input must be a row of weight");
}

struct Aligned {
  static constexpr int kVectors = 4, kRows = 1;
  Vector<Word> whole;

  __device__ __forceinline__ void fetch(const Word* const* rows, int column, int /*width*/, const Word* /*end*/) {
    whole = {__ldg(reinterpret_cast<const uint4*>(rows[0] + column))};
  }
  __device__ __forceinline__ Vector<Word> vector() const { return whole; }
};

struct Spanning {
  static constexpr int kVectors = 2, kRows = 2;
  LooseVector<Word> first, second;
  int from_first;

  __device__ __forceinline__ void fetch(const Word* const* rows, int column, int width, const Word* end) {
    from_first = min(width - column, kWords);
    first = LooseVector<Word>::fetch(rows[0], column, width, end);
    if (from_first < kWords) second = LooseVector<Word>::fetch(rows[1], -from_first, width, end);
  }
  __device__ __forceinline__ Vector<Word> vector() const {
    const uint4 low = first.vector().bits;
    if (from_first == kWords) return {low};
    const uint4 high = second.vector().bits;
    const auto join = [&](uint32_t of_first, uint32_t of_second, int pair) {
      const uint32_t mask = __funnelshift_lc(~0u, 0, 16 * max(from_first - 2 * pair, 0));
      return (of_first & mask) | (of_second & ~mask);
    };
    return {{join(low.x, high.x, 0), join(low.y, high.y, 1), join(low.z, high.z, 2), join(low.w, high.w, 3)}};
  }
};

// A thread has `Source::kVectors`, each of which may span `Source::kRows`.
template <class Source>
__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ ForwardParams params, RowLength width) {
  constexpr int kVectors = Source::kVectors, kRows = Source::kRows;
  const Cells<kVectors, kWords> cells(blockIdx.x, width);
  int64_t tokens[kVectors * kRows];
#pragma unroll
  for (int i = 0; i < kVectors * kRows; ++i) tokens[i] = cells[i / kRows].row + i % kRows;
  const Word* rows[kVectors * kRows];
  find_rows(params, tokens, rows);

  const Word* end =
      static_cast<const Word*>(params.weight) + (params.rows - 1) * (params.stride_bytes / 2) + width.count;
  Source sources[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) sources[i].fetch(rows + i * kRows, cells[i].column, width.count, end);
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const int64_t start = cells[i].row * width.count + cells[i].column;
    Word* out = static_cast<Word*>(params.out) + start;
    if constexpr (kRows == 1) {
      sources[i].vector().store_if(cells[i].row < params.tokens, out);
    } else {
      store_part(sources[i].vector(), out, 0, min(params.tokens * width.count - start, int64_t{kWords}));
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    gather_words(const __grid_constant__ ForwardParams params, RowLength width) {
  const Cells<kWords> cells(blockIdx.x, width);
  int64_t tokens[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) tokens[i] = cells[i].row;
  const Word* rows[kWords];
  find_rows(params, tokens, rows);
  Word words[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __ldg(rows[i] + cells[i].column);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if (tokens[i] < params.tokens) static_cast<Word*>(params.out)[tokens[i] * width.count + cells[i].column] = words[i];
  }
}

template <class Source>
cudaError_t launch_gather(const ForwardParams& params, int width, cudaStream_t stream) {
  const Grid grid{Cells<Source::kVectors, kWords>::blocks(params.tokens, width), kThreads};
  return launch(gather<Source>, grid, stream, params, RowLength(width));
}

}  // namespace

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  const bool aligned = (reinterpret_cast<uintptr_t>(params.weight) | params.row_bytes | params.stride_bytes) % 16 == 0;
  const int width = params.row_bytes / sizeof(Word);
  if (aligned) return launch_gather<Aligned>(params, width, stream);
  if (width >= kWords) return launch_gather<Spanning>(params, width, stream);
  return launch(gather_words, {Cells<kWords>::blocks(params.tokens, width), kThreads}, stream, params,
                RowLength(width));
}

}  // namespace torchweld::embedding
