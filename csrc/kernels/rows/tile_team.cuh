// Stands in for a Team where rows are short and do not end on 16-byte boundaries, so that teams would idle and store
// fragments. It takes dense 16-bit tensors only.
//
// A block's `row` is a tile of whole rows, which ends on a 16-byte boundary and is dealt out in vectors, with no regard
// to where rows end. So each of a thread's elements keeps its column. To add up the rows, a few lanes each read one
// from the ring, and leave what the elements need to know of it.
#pragma once

#include "kernels/common/row_team.cuh"
#include "kernels/rows/params.h"

namespace torchweld::rows {

template <class T, Formula kFormula, bool kBackward>
class TileTeam {
 public:
  using Element = T;
  static constexpr Variant kVariant{kFormula, kBackward, Alignment::kAligned, sizeof(T), true};
  static constexpr int kInputs = kVariant.inputs(), kDepth = kVariant.depth();
  static constexpr int kInput = 0, kGate = 1, kGradOut = kInputs - 1;

  __device__ __forceinline__ explicit TileTeam(const Params& params)
      : params_(params), columns_{static_cast<int>(threadIdx.x), params.plan.team, params.tiles.rows * params.width} {}

  __device__ __forceinline__ int turns() const { return params_.plan.turns(blockIdx.x, params_.tiles.count); }
  __device__ __forceinline__ int first_row() const { return blockIdx.x; }

  __device__ __forceinline__ TileTeam& start_feed() {
#pragma unroll 1
    for (int stage = 0; stage < kDepth - 1; ++stage) request(stage);
    if constexpr (kBackward && kVariant.rounds() > 0) {
#pragma unroll 1
      for (int column = threadIdx.x; column < params_.width; column += blockDim.x)
        weights()[column] = params_.weight.data ? load(params_.weight, column) + params_.weight_offset : 1;
    }
    return *this;
  }

  __device__ __forceinline__ void take(RowValues (&inputs)[kInputs]) {
    wait_for_copies<kDepth - 2>();
    if constexpr (kVariant.rounds() > 0) __syncthreads();
    request(stage_);
    stage_ = stage_ == kDepth - 1 ? 0 : stage_ + 1;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      Vector<T> pieces[Mine::kPieces];
#pragma unroll
      for (int piece = 0; piece < Mine::kPieces; ++piece)
        pieces[piece] = Vector<T>::load(staged(stage_, input) + columns_.start_of(piece));
      inputs[input] = Mine::unpack(pieces);
    }
  }

  __device__ __forceinline__ RowValues parameter(const AnyFloats& tensor) const {
    RowValues values{};
    if (!tensor.data) return values;
    with_elements(tensor, [&](const auto* elements) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i)
        values[i] = static_cast<float>(elements[columns_[i] - row_of(columns_[i]) * params_.width]);
    });
    return values;
  }

  // One row of the tile, as the lanes that add it up see it.
  struct Row {
    const TileTeam& team;
    const T* start;
    bool exists;

    __device__ __forceinline__ float at(int input, int column) const {
      return static_cast<float>(start[input * team.capacity() + column]);
    }
    __device__ __forceinline__ float weight_at(int column) const { return team.weights()[column]; }

    // The means of what `add(column, sums)` adds.
    template <int kSums, class Add>
    __device__ __forceinline__ Floats<kSums> average(const Add& add) const {
      const int lanes = team.params_.tiles.lanes;
      Floats<kSums> sums{};
#pragma unroll 4
      for (int column = threadIdx.x & (lanes - 1); column < team.params_.width; column += lanes) add(column, sums);
      sums = add_lanes(sums, lanes);
#pragma unroll
      for (float& sum : sums.values) sum *= team.params_.share_of_column;
      return sums;
    }
  };

  // Calls `use(i, describe(row))` for each of the thread's elements, with the row that it lies in.
  template <class Describe, class Use>
  __device__ __forceinline__ void for_each_with_row(int tile, const Describe& describe, const Use& use) const {
    using Description = decltype(describe(std::declval<Row>()));
    static_assert(sizeof(Description) <= kBytesOfTileRow);
    auto* descriptions = reinterpret_cast<Description*>(staged(kDepth, 0));
    const int rows = params_.tiles.rows, lane_bits = __popc(params_.tiles.lanes - 1);
#pragma unroll 1
    for (int row = threadIdx.x >> lane_bits; row - (lane_index() >> lane_bits) < rows; row += blockDim.x >> lane_bits) {
      const T* start = staged(stage_, 0) + min(row, rows - 1) * params_.width;
      const Description description = describe(Row{*this, start, row < params_.rows - tile * rows});
      if (row < rows && (threadIdx.x & (params_.tiles.lanes - 1)) == 0) descriptions[row] = description;
    }
    __syncthreads();
#pragma unroll
    for (int piece = 0; piece < Mine::kPieces; ++piece) {
      const int start = pinned(columns_.has(piece * Mine::kPieceSize) ? columns_.start_of(piece) : 0);
#pragma unroll
      for (int i = 0; i < Mine::kPieceSize; ++i)
        use(piece * Mine::kPieceSize + i, Description(descriptions[row_of(start + i)]));
    }
  }

  __device__ __forceinline__ void store(void* result, int tile, const RowValues& values) const {
    T* start = static_cast<T*>(result) + int64_t{tile} * columns_.width;
    if (tile < params_.tiles.count - 1) return columns_.store(start, values);
    Columns<T, kThreadColumns, Alignment::kInPhase>{columns_.thread, columns_.threads, last_size()}.store(start,
                                                                                                          values);
  }

  // As RowTeam's.
  template <int kCount>
  __device__ __forceinline__ void leave_partials(float* const (&partials)[kCount],
                                                 const RowValues (&gradients)[kCount]) const {
    float* tiles = reinterpret_cast<float*>(staged(0, 0));
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kCount * kThreadColumns; ++index) {
      const int parameter = index / kThreadColumns, i = index % kThreadColumns;
      tiles[parameter * capacity() + columns_[i]] = gradients[parameter][i];
    }
    __syncthreads();
    add_staged_partials(partials, int64_t{blockIdx.x} * params_.width, {0, params_.width}, params_.tiles.rows,
                        [&](int parameter, int row) { return tiles + parameter * capacity() + row * params_.width; });
  }

 private:
  using Mine = Columns<T, kThreadColumns>;

  __device__ __forceinline__ int capacity() const { return params_.plan.slice_width(); }
  __device__ __forceinline__ int row_of(int element) const {
    return __umulhi(2 * element, params_.tiles.reciprocal_width);
  }
  __device__ __forceinline__ int last_size() const {
    return (params_.rows - (params_.tiles.count - 1) * params_.tiles.rows) * params_.width;
  }

  __device__ __forceinline__ T* staged(int stage, int input) const {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<T*>(shared) + (stage * kInputs + input) * capacity();
  }
  __device__ __forceinline__ float* weights() const {
    return reinterpret_cast<float*>(staged(kDepth, 0)) + params_.tiles.rows * kBytesOfTileRow / sizeof(float);
  }

  __device__ __forceinline__ void request(int stage) {
    const auto request_with = [&](int size, const auto& copy) {
#pragma unroll
      for (int index = 0; index < kInputs * Mine::kPieces; ++index) {
        const int input = index / Mine::kPieces, start = columns_.start_of(index % Mine::kPieces);
        const RowTensor& tensor = input == kInput                  ? params_.input
                                  : kBackward && input == kGradOut ? params_.grad_out
                                                                   : params_.gate;
        copy(shared_address(staged(stage, input) + start),
             static_cast<const T*>(tensor.data) + int64_t{requested_} * columns_.width + start,
             (size - start) * int{sizeof(T)});
      }
    };
    if (requested_ < params_.tiles.count - 1) {
      request_with(columns_.width, WholeCopy{});
    } else if (requested_ == params_.tiles.count - 1) {
      request_with(last_size(), [](auto... arguments) { copy_last_bytes(arguments...); });
    }
    commit_copies();
    requested_ += gridDim.x;
  }

  const Params& params_;
  const Mine columns_;
  int requested_ = blockIdx.x, stage_ = kDepth - 1;
};

}  // namespace torchweld::rows
