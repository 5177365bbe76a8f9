// Joins the segments of split sequences in float32. Each has been scanned from a zero state; this adds its transition
// times the true state that enters it, in order. Backward does the same from the end, with the transposed transitions.
//
// Tiling:  a block for each direction, sequence, value head and 8 value columns. A team of eight threads shares four
//          rows of the state.
// Memory:  those columns of two states, 16 KB. Transitions come from L2.
#include "kernels/common/launch.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/common/vector.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int kThreads = 256, kColumns = 8, kRows = 4, kMostKeys = 256;

// Indexed by column and row / kRows. The padding spreads the columns over the banks.
using Carried = float4[kColumns][kMostKeys / kRows + 1];

// Four rows of `transition`, or of its transpose, times the state's column `place`. The team splits the sum, and then
// trades until each thread has one column.
template <bool kTransposed>
__device__ __forceinline__ Floats<kRows> product(const float* transition, int first_row, int key_dim,
                                                 const Carried& state, int place) {
  constexpr int kInFlight = 4, kStride = kRows * kColumns;
  Floats<kRows> sums[kColumns] = {};
  for (int first = place * kRows; first < key_dim; first += kInFlight * kStride) {
    Floats<kRows> squares[kInFlight][kRows];
#pragma unroll
    for (int index = 0; index < kInFlight * kRows; ++index) {
      const int inner = first + index / kRows * kStride, line = index % kRows;
      const int offset = kTransposed ? (inner + line) * key_dim + first_row : (first_row + line) * key_dim + inner;
      const bool exists = inner < key_dim && first_row < key_dim;
      squares[index / kRows][line] = (exists ? Vector<float>::load(transition + offset) : Vector<float>{}).unpack();
    }
#pragma unroll
    for (int index = 0; index < kInFlight * kColumns; ++index) {
      const int inner = first + index / kColumns * kStride, column = index % kColumns;
      const auto& square = squares[index / kColumns];
      const float4 four = inner < key_dim ? state[column][inner / kRows] : float4{};
      const float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int term = 0; term < kRows * kRows; ++term) {
        const int row = term % kRows, line = term / kRows;
        sums[column][row] = fmaf(kTransposed ? square[line][row] : square[row][line], values[line], sums[column][row]);
      }
    }
  }
#pragma unroll
  for (int count = kColumns / 2; count > 0; count /= 2) {
    const bool upper = place & count;
#pragma unroll
    for (int index = 0; index < kColumns / 2 * kRows; ++index) {
      if (index >= count * kRows) continue;
      const float low = sums[index / kRows][index % kRows], high = sums[index / kRows + count][index % kRows];
      sums[index / kRows][index % kRows] = (upper ? high : low) + shuffle_xor(upper ? low : high, count);
    }
  }
  return sums[0];
}

__global__ void __launch_bounds__(kThreads, 2) chain(const __grid_constant__ Params params, int starts) {
  __shared__ Carried carried[2];
  const Sizes& sizes = params.sizes;
  const Chunking& chunking = params.plan.chunking;
  const int groups = sizes.value_dim / kColumns, head = blockIdx.x / groups % sizes.value_heads;
  const int rest = blockIdx.x / groups / sizes.value_heads, first = rest % starts * (chunking.segments / starts);
  const bool reversed = rest >= starts;
  const Segment segment = chunking.segment(first);
  if (!segment.is_first() || segment.count <= 2) return;

  float* states = reversed ? params.plan.entering_gradients : params.plan.leaving_states;
  const int place = threadIdx.x % kColumns, column = blockIdx.x % groups * kColumns + place;
  // The first segment was scanned from its true state, and nothing follows the last.
  for (int step = 0; step < segment.count - 1; ++step) {
    const int entry = first + (reversed ? segment.count - 1 - step : step);
    const float* transition = params.matrix_in(params.plan.transitions, entry, head, sizes.key_dim);
    const Carried& entering = carried[(step + 1) % 2];
    for (int base = 0; base < sizes.key_dim; base += kThreads / kColumns * kRows) {
      const int row = base + threadIdx.x / kColumns * kRows;
      float* address = params.state_in(states, entry, head) + (row * sizes.value_dim + column);
      Floats<kRows> values{}, added{};
#pragma unroll
      for (int line = 0; line < kRows; ++line)
        values[line] = row < sizes.key_dim ? address[line * sizes.value_dim] : 0.f;
      if (step > 0) {
        added = reversed ? product<true>(transition, row, sizes.key_dim, entering, place)
                         : product<false>(transition, row, sizes.key_dim, entering, place);
      }
#pragma unroll
      for (int line = 0; line < kRows; ++line) {
        values[line] += added[line];
        if (row < sizes.key_dim) address[line * sizes.value_dim] = values[line];
      }
      carried[step % 2][place][row / kRows] = {values[0], values[1], values[2], values[3]};
    }
    __syncthreads();
  }
}

}  // namespace

cudaError_t launch_chain(const Params& params, cudaStream_t stream) {
  const Sizes& sizes = params.sizes;
  // The segments that may start a sequence.
  const int starts = sizes.is_packed ? params.plan.chunking.segments : sizes.batch;
  const int directions = params.plan.entering_gradients ? 2 : 1;
  const int64_t blocks = int64_t{directions} * starts * sizes.value_heads * (sizes.value_dim / kColumns);
  return launch(chain, {blocks, kThreads}, stream, params, starts);
}

}  // namespace torchweld::gated_delta_rule
