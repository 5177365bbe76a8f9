// Forward of embedding: a copy of rows, whatever their dtype.
//
// Tiling:  a thread moves 64 bytes, or 16 smaller words, in the widest words that the addresses allow.
// Memory:  registers only.
#include <cassert>

#include "kernels/common/launch.cuh"
#include "kernels/embedding/cells.cuh"
#include "kernels/embedding/params.h"

namespace torchweld::embedding {
namespace {

template <class Word>
constexpr int kWords = sizeof(Word) == 16 ? 4 : 16;

template <class Word>
__global__ void __launch_bounds__(kThreads) gather(const __grid_constant__ ForwardParams params) {
  constexpr int kCount = kWords<Word>;
  const Cells<kCount> cells(blockIdx.x, params.row_bytes / sizeof(Word));
  int64_t ids[kCount] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) ids[i] = load(params.ids, min(cells[i].row, params.tokens - 1));
  bool all_exist = true;
#pragma unroll
  for (const int64_t id : ids) all_exist &= id >= 0 && id < params.rows;
  assert(all_exist && "each id in input must be a row of weight");
  if (!all_exist) return;

  Word words[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const void* row = static_cast<const char*>(params.weight) + ids[i] * params.stride_bytes;
    words[i] = __ldg(static_cast<const Word*>(row) + cells[i].column);
  }
  Word* out = static_cast<Word*>(params.out) + int64_t{blockIdx.x} * kCount * kThreads + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (cells[i].row < params.tokens) __stwb(out + i * kThreads, words[i]);
  }
}

template <class Word>
cudaError_t launch_with(const ForwardParams& params, cudaStream_t stream) {
  const int64_t blocks = Cells<kWords<Word>>::blocks(params.tokens, params.row_bytes / sizeof(Word));
  return launch(gather<Word>, {blocks, kThreads}, stream, params);
}

}  // namespace

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  const uint64_t all_steps = reinterpret_cast<uintptr_t>(params.weight) | params.row_bytes | params.stride_bytes;
  if (all_steps % 16 == 0) return launch_with<uint4>(params, stream);
  return all_steps % 4 == 0 ? launch_with<uint32_t>(params, stream) : launch_with<uint16_t>(params, stream);
}

}  // namespace torchweld::embedding
