// Forward of embedding: a copy of rows, whatever their dtype.
//
// Tiling:  a thread writes four aligned vectors. Where rows are not aligned, it reads two for each.
// Memory:  registers only.
#include <cassert>

#include "kernels/common/launch.cuh"
#include "kernels/embedding/cells.cuh"
#include "kernels/embedding/loose_vector.cuh"
#include "kernels/embedding/params.h"

namespace torchweld::embedding {
namespace {

constexpr int kCount = 4;
using Word = uint16_t;

template <bool kAligned>
__global__ void __launch_bounds__(kThreads)
    gather(const __grid_constant__ ForwardParams params, int width, RowLength vectors) {
  const Cells<kCount> cells(blockIdx.x, vectors);
  int64_t ids[kCount] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) ids[i] = load(params.ids, min(cells[i].row, params.tokens - 1));
  bool all_exist = true;
#pragma unroll
  for (const int64_t id : ids) all_exist &= id >= 0 && id < params.rows;
  assert(all_exist && "each id in input must be a row of weight");
  if (!all_exist) return;

  const auto start_of = [&](const Cell& cell) -> int {
    return cell.column * kVectorSize<Word> - (kAligned ? 0 : phase_of(cell.row, width, sizeof(Word)));
  };
  const auto row_at = [&](int64_t id) {
    return static_cast<const Word*>(params.weight) + id * (params.stride_bytes / int{sizeof(Word)});
  };
  std::conditional_t<kAligned, Vector<Word>, LooseVector<Word>> fetched[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Word* row = row_at(ids[i]);
    if constexpr (kAligned) {
      fetched[i] = {__ldg(reinterpret_cast<const uint4*>(row + start_of(cells[i])))};
    } else {
      fetched[i] = LooseVector<Word>::fetch(row, start_of(cells[i]), width, row_at(params.rows - 1) + width);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (cells[i].row >= params.tokens) return;
    const int start = start_of(cells[i]);
    Word* out = static_cast<Word*>(params.out) + cells[i].row * width + start;
    if constexpr (kAligned) {
      fetched[i].store(out);
    } else {
      store_part(fetched[i].vector(), out, -start, width - start);
    }
  }
}

}  // namespace

cudaError_t launch_forward(const ForwardParams& params, cudaStream_t stream) {
  const bool aligned = (reinterpret_cast<uintptr_t>(params.weight) | params.row_bytes | params.stride_bytes) % 16 == 0;
  const int width = params.row_bytes / sizeof(Word);
  const int vectors = ceil_div(width_with_phase(width, sizeof(Word)), kVectorSize<Word>);
  const Grid grid{Cells<kCount>::blocks(params.tokens, vectors), kThreads};
  return launch(aligned ? gather<true> : gather<false>, grid, stream, params, width, RowLength(vectors));
}

}  // namespace torchweld::embedding
