// Backward of embedding, from the tokens in the order of their ids.
//
// Tiling:  a thread keeps 32 bytes of a row. `sum_pieces` adds up each piece that holds one id only, so that a
//          frequent id is spread over the GPU. In `write_rows`, the team at the start of each id's run adds its
//          pieces and its other tokens, in order. The blocks after those zero the rows that no token named; if rows
//          are not aligned, the whole gradient is zeroed first.
// Memory:  registers only; in global memory, a float32 row for each piece and an integer for each row.
#include <array>

#include "kernels/common/columns.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/embedding/cells.cuh"
#include "kernels/embedding/loose_vector.cuh"
#include "kernels/embedding/params.h"

namespace torchweld::embedding {
namespace {

constexpr int kZerosPerThread = 8;

__device__ __forceinline__ bool has_gradient(const BackwardParams& params, uint32_t id) { return id < params.rows; }

template <class T, bool kAligned>
class RowSum {
  static constexpr int kCount = 2 * kVectorSize<T>;
  // The gradient's row is in phase with itself, and the others are fetched to match.
  using Mine = Columns<T, kCount>;

 public:
  __device__ __forceinline__ RowSum(const BackwardParams& params, int thread, uint32_t id)
      : params_(params), id_(id), columns_{thread, params.team, params.width + phase()} {}

  __device__ __forceinline__ void add_tokens(int begin, int end) {
    const T* grad_out = static_cast<const T*>(params_.grad_out);
    constexpr int kInFlight = kAligned ? 4 : 2;
    for (int first = begin; first < end; first += kInFlight) {
      uint32_t tokens[kInFlight];
      decltype(fetch(grad_out, true)) rows[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) tokens[i] = __ldg(params_.sorted.tokens + min(first + i, end - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        rows[i] = fetch(grad_out + tokens[i] * params_.grad_out_stride, first + i < end);
#pragma unroll
      for (const auto& row : rows) {
        if constexpr (kAligned) {
          add(Mine::unpack(row.pieces));
        } else {
          add(Mine::unpack({row[0].vector(), row[1].vector()}));
        }
      }
    }
  }

  __device__ __forceinline__ void add_pieces(int begin, int end) {
    stream<2>(
        begin, end, 1, [&](int piece) { return of_piece().load(piece_row(piece)); },
        [&](int, const Floats<kCount>& values) { add(values); });
  }

  __device__ __forceinline__ void store_piece(int piece) const { of_piece().store(piece_row(piece), sum_); }

  __device__ __forceinline__ void store_row() const {
    T* row = static_cast<T*>(params_.grad_weight) + int64_t{id_} * params_.width - phase();
    if constexpr (kAligned) {
      columns_.store(row, sum_);
    } else {
#pragma unroll
      for (int piece = 0; piece < Mine::kPieces; ++piece) {
        const int start = columns_.start_of(piece);
        store_part(Mine::pack(sum_, piece), row + start, phase() - start, columns_.width - start);
      }
    }
  }

 private:
  __device__ __forceinline__ int phase() const { return kAligned ? 0 : phase_of(id_, params_.width, sizeof(T)); }

  __device__ __forceinline__ auto fetch(const T* row, bool exists) const {
    if constexpr (kAligned) {
      return columns_.fetch(row, exists);
    } else {
      const T* end =
          static_cast<const T*>(params_.grad_out) + (params_.tokens - 1) * params_.grad_out_stride + params_.width;
      const auto piece = [&](int index) {
        return exists ? LooseVector<T>::fetch(row, columns_.start_of(index) - phase(), params_.width, end)
                      : LooseVector<T>{};
      };
      return std::array{piece(0), piece(1)};
    }
  }

  __device__ __forceinline__ void add(const Floats<kCount>& values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum_[i] += values[i];
  }

  __device__ __forceinline__ Columns<float, kCount> of_piece() const {
    return {columns_.thread, params_.team, params_.team * kCount};
  }

  __device__ __forceinline__ float* piece_row(int piece) const {
    return params_.piece_sums + int64_t{piece} * params_.team * kCount;
  }

  const BackwardParams& params_;
  uint32_t id_;
  Mine columns_;
  Floats<kCount> sum_{};
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) sum_pieces(const __grid_constant__ BackwardParams params, RowLength team) {
  const uint32_t* ids = params.sorted.ids;
  for (int64_t place = int64_t{blockIdx.x} * kThreads + threadIdx.x; place < params.tokens;
       place += int64_t{gridDim.x} * kThreads) {
    const bool ends_run = place + 1 == params.tokens || ids[place + 1] != ids[place];
    if (ends_run && has_gradient(params, ids[place])) params.run_ends[ids[place]] = place + 1;
  }

  const auto [piece, thread] = Cells<1>(blockIdx.x, team)[0];
  if (piece >= params.tokens / params.piece_size) return;
  const int begin = piece * params.piece_size, end = begin + params.piece_size;
  if (ids[begin] != ids[end - 1] || !has_gradient(params, ids[begin])) return;
  RowSum<T, kAligned> sum(params, thread, ids[begin]);
  sum.add_tokens(begin, end);
  sum.store_piece(piece);
}

template <class T, bool kAligned>
__device__ __forceinline__ void sum_run(const BackwardParams& params, const RowLength& team) {
  const auto [begin, thread] = Cells<1>(blockIdx.x, team)[0];
  if (begin >= params.tokens) return;
  const uint32_t id = params.sorted.ids[begin];
  if ((begin > 0 && params.sorted.ids[begin - 1] == id) || !has_gradient(params, id)) return;
  const int end = params.run_ends[id], size = params.piece_size;
  const int first_piece = ceil_div(static_cast<int>(begin), size), last_piece = end / size;
  RowSum<T, kAligned> sum(params, thread, id);
  sum.add_tokens(begin, min(end, first_piece * size));
  sum.add_pieces(first_piece, last_piece);
  sum.add_tokens(max(first_piece, last_piece) * size, end);
  sum.store_row();
}

template <class T>
__device__ __forceinline__ void zero_absent_rows(const BackwardParams& params, uint32_t block,
                                                 const RowLength& vectors) {
  const Cells<kZerosPerThread> cells(block, vectors);
  bool absent[kZerosPerThread];
#pragma unroll
  for (int i = 0; i < kZerosPerThread; ++i) {
    absent[i] = cells[i].row < params.rows && __ldg(params.run_ends + cells[i].row) == 0;
  }
#pragma unroll
  for (int i = 0; i < kZerosPerThread; ++i) {
    T* row = static_cast<T*>(params.grad_weight) + cells[i].row * params.width;
    Vector<T>{}.store_if(absent[i], row + cells[i].column * kVectorSize<T>);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads, 3)
    write_rows(const __grid_constant__ BackwardParams params, RowLength team, uint32_t run_blocks, RowLength vectors) {
  if (blockIdx.x < run_blocks) {
    sum_run<T, kAligned>(params, team);
  } else {
    zero_absent_rows<T>(params, blockIdx.x - run_blocks, vectors);
  }
}

template <class T, bool kAligned>
cudaError_t launch_with(const BackwardParams& params, cudaStream_t stream) {
  const RowLength team(params.team);
  const int64_t piece_blocks =
      std::max(Cells<1>::blocks(params.tokens / params.piece_size, params.team), Cells<4>::blocks(params.tokens, 1));
  TORCHWELD_TRY(launch(sum_pieces<T, kAligned>, {piece_blocks, kThreads}, stream, params, team));
  const int vectors = ceil_div(params.width, kVectorSize<T>);
  const int64_t run_blocks = Cells<1>::blocks(params.tokens, params.team);
  if (!kAligned) TORCHWELD_TRY(cudaMemsetAsync(params.grad_weight, 0, sizeof(T) * params.rows * params.width, stream));
  const Grid grid{run_blocks + (kAligned ? Cells<kZerosPerThread>::blocks(params.rows, vectors) : 0), kThreads};
  return launch(write_rows<T, kAligned>, grid, stream, params, team, run_blocks, RowLength(vectors));
}

}  // namespace

cudaError_t launch_backward(const BackwardParams& params, cudaStream_t stream) {
  TORCHWELD_TRY(launch_sort(params, stream));
  TORCHWELD_TRY(cudaMemsetAsync(params.run_ends, 0, sizeof(int) * params.rows, stream));
  return with_type(params.dtype, [&]<class T>() {
    return params.aligned ? launch_with<T, true>(params, stream) : launch_with<T, false>(params, stream);
  });
}

}  // namespace torchweld::embedding
