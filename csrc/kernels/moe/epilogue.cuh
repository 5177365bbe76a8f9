// The epilogues of the grouped GEMMs, on every GPU. A warp runs them one subtile at a time, on values that are already
// rounded. The two that compute the activation come in pieces, each short enough to hide under one K step on Hopper.
#pragma once

#include "kernels/common/device/gating.cuh"
#include "kernels/common/device/vector.cuh"
#include "kernels/common/host/launch.cuh"
#include "kernels/common/mma/epilogue.cuh"
#include "kernels/moe/params.h"

namespace torchweld::moe {

static_assert(kBlockK == kSubtileColumns && kEpilogueRows == kSubtileRows);

// A column of the activation needs a gate and an up, so the tiles of that GEMM alternate between subtiles of the two.
template <Gemm kGemm>
constexpr int kSubtilesPerOutput = kGemm == Gemm::kActivation ? 2 : 1;

// The pieces between `prepare` and `write`. kActivation stages its subtiles, and activates three quarters of the rows.
// kGradPreactivation differentiates each half of the columns.
template <Gemm kGemm>
constexpr int kEarlyPieces = kGemm == Gemm::kActivation          ? 4
                             : kGemm == Gemm::kGradPreactivation ? 2
                                                                 : 0;

// Where a subtile belongs. Only its first `rows` exist, if any.
struct Place {
  int expert, row, rows, column;

  __device__ __forceinline__ GmemSubtile in(const Matrix& matrix) const { return in(matrix, 0, matrix.columns); }

  __device__ __forceinline__ GmemSubtile in_own_expert(const Matrix& matrices) const {
    GmemSubtile subtile = in(matrices);
    subtile.corner += expert * matrices.expert_stride;
    return subtile;
  }

  // The first `split` columns of the matrix are its part 0, such as the gate, and the others are part 1.
  __device__ __forceinline__ GmemSubtile in(const Matrix& matrix, int part, int split) const {
    return {matrix.data + int64_t{row} * matrix.row_stride + (part * split + column), matrix.row_stride, rows,
            (part == 0 ? split : matrix.columns - split) - column};
  }
};

// Swaps the inner two of four 16-bit numbers, which interleaves two gates with their ups, or undoes that.
__device__ __forceinline__ uint2 interleave(uint32_t first, uint32_t second) {
  return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
}

template <class T>
__device__ __forceinline__ uint32_t add_pairs(uint32_t first, uint32_t second) {
  using Pair = std::conditional_t<std::is_same_v<T, bfloat16>, __nv_bfloat162, __half2>;
  const Pair sum = __hadd2(reinterpret_cast<const Pair&>(first), reinterpret_cast<const Pair&>(second));
  return reinterpret_cast<const uint32_t&>(sum);
}

template <class T, Gemm kGemm>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const GemmParams& params, Staging& first, Staging& second)
      : params_(params), first_(first), second_(second) {}

  // Brings into L2 what `prepare` will fetch, since a short main loop leaves that fetch little time.
  __device__ __forceinline__ void prefetch(const Place& place) const {
    if constexpr (kGemm == Gemm::kGradPreactivation) {
      const Matrix& saved = params_.preactivation;
      const int row = lane_index() % kSubtileRows,
                column = place.column + lane_index() / kSubtileRows * params_.columns;
      if (row < place.rows && place.column < params_.columns && column < saved.columns)
        prefetch_to_l2(saved.data + int64_t{place.row + row} * saved.row_stride + column);
    }
  }

  // Starts to fetch what the pieces will need at `place`.
  __device__ __forceinline__ void prepare(const Place& place) {
    if constexpr (kGemm == Gemm::kGradPreactivation) {
      __syncwarp();
      place.in(params_.preactivation, 0, params_.columns).fetch(first_);
      place.in(params_.preactivation, 1, params_.columns).fetch(second_);
      cp_async_commit();
      prefetch({place.expert, place.row, place.rows, place.column + kBlockK});
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        weights_[half] = grad_weights_[half] = 0;
        if (row_in_warp(half) < place.rows)
          weights_[half] = params_.routing.weight_of_row[place.row + row_in_warp(half)];
      }
    } else if (has_bias()) {
      fetch_bias(place);
    }
  }

  __device__ __forceinline__ void run_early_piece(const Place& place, Subtile<T>* subtiles, int piece) {
    if constexpr (kGemm == Gemm::kActivation) {
      piece == 0 ? stage(subtiles) : activate(place, piece - 1);
    } else if constexpr (kGemm == Gemm::kGradPreactivation) {
      cp_async_wait<0>();
      __syncwarp();
      with_gated_activation<T, true>(params_.gating, [&](auto gating) {
        differentiate(gating, subtiles[0], 2 * piece);
        differentiate(gating, subtiles[0], 2 * piece + 1);
      });
    }
  }

  // Runs the last piece.
  __device__ __forceinline__ void write(const Place& place, Subtile<T>* subtiles) const {
    if constexpr (kGemm == Gemm::kActivation) {
      activate(place, kQuarters - 1);
    } else if constexpr (kGemm == Gemm::kGradPreactivation) {
      write_grad_preactivation(place);
      if (params_.weighted_activation.data) place.in(params_.weighted_activation).write(subtiles[0], first_);
      if (params_.grad_weight_parts) write_grad_weight_parts(place);
    } else if constexpr (kGemm == Gemm::kLinear) {
      if (has_bias()) add_bias(subtiles);
      place.in(params_.result).write(subtiles[0], first_);
    } else {
      place.in_own_expert(params_.result).write(subtiles[0], first_);
    }
  }

 private:
  static constexpr int kVector = kVectorSize<T>, kRowsAtOnce = kWarpSize / kLanesInSubtileRow;
  static constexpr int kParts = kSubtilesPerOutput<kGemm>, kQuarters = 4;

  __device__ __forceinline__ bool has_bias() const {
    return (kGemm == Gemm::kActivation || kGemm == Gemm::kLinear) && params_.bias.data;
  }

  // The bias of each subtile goes to an unswizzled row of `second_`.
  __device__ __forceinline__ void fetch_bias(const Place& place) const {
    const Matrix& bias = params_.bias;
    const int part = lane_index() / kLanesInSubtileRow;
    const int column = (kParts == 1 ? place.column : params_.gate_up_column(place.column, part)) +
                       lane_index() % kLanesInSubtileRow * kVector;
    __syncwarp();
    cp_async(second_.address() + 16 * lane_index(), bias.data + int64_t{place.expert} * bias.row_stride + column,
             part < kParts && column < bias.columns);
    cp_async_commit();
  }

  __device__ __forceinline__ void add_bias(Subtile<T>* subtiles) const {
    cp_async_wait<0>();
    __syncwarp();
    const uint32_t* pairs = reinterpret_cast<const uint32_t*>(&second_) + lane_index() % kQuad;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int index = 0; index < kBlockK / kQuad; ++index) {
        uint32_t& pair = subtiles[part].pairs[index];
        pair = add_pairs<T>(pair, pairs[part * kBlockK / 2 + index / 2 * kQuad]);
      }
    }
  }

  // The staged gates and ups of the eight columns of the activation from `column`.
  __device__ __forceinline__ std::array<Vector<T>, 2> staged_gate_and_up(int row, int column) const {
    if (!params_.is_interleaved) return {{{first_.vector(row, column)}, {second_.vector(row, column)}}};
    const Staging& staging = 2 * column < kBlockK ? first_ : second_;
    const uint4 low = staging.vector(row, 2 * column % kBlockK),
                high = staging.vector(row, 2 * column % kBlockK + kVector);
    const uint2 a = interleave(low.x, low.y), b = interleave(low.z, low.w), c = interleave(high.x, high.y),
                d = interleave(high.z, high.w);
    return {{{{a.x, b.x, c.x, d.x}}, {{a.y, b.y, c.y, d.y}}}};
  }

  __device__ __forceinline__ void stage(Subtile<T>* subtiles) const {
    if (has_bias()) add_bias(subtiles);
    __syncwarp();
    store_fragment(subtiles[0], first_, 0);
    store_fragment(subtiles[1], second_, 0);
    __syncwarp();
  }

  // Each lane activates the vectors that it takes from staging, so the activation itself needs no staging.
  __device__ __forceinline__ void activate(const Place& place, int quarter) const {
    const int row = quarter * kRowsAtOnce + lane_index() / kLanesInSubtileRow;
    const int own_column = lane_index() % kLanesInSubtileRow * kVector, column = place.column + own_column;
    const bool exists = row < place.rows && column < params_.columns;
    const auto store = [&](const Matrix& matrix, int part, const Vector<T>& vector) {
      const int at = column + part * params_.columns;
      vector.store_if(exists && at < matrix.columns,
                      reinterpret_cast<T*>(matrix.data) + int64_t{place.row + row} * matrix.row_stride + at);
    };
    const std::array<Vector<T>, 2> parts = staged_gate_and_up(row, own_column);
    store(params_.preactivation, 0, parts[0]);
    store(params_.preactivation, 1, parts[1]);
    with_gated_activation<T, true>(params_.gating, [&]<GatingFormula kFormula>(GatedActivation<T, kFormula> gating) {
#pragma unroll
      for (int part = 0; part < (kFormula == GatingFormula::kSquaredRelu ? 2 : 1); ++part) {
        Floats<kVector> values = parts[part].unpack();
        const Floats<kVector> up = parts[1].unpack();
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] = gating.forward(values[i], up[i]);
        store(params_.result, part, Vector<T>::pack(values));
      }
    });
  }

  // A quarter of the staged gate and up become their gradients. The first quarter of `subtile`, the activation's
  // gradient, becomes the weighted activation and moves to the end, so that one copy of this code serves all quarters.
  template <GatingFormula kFormula>
  __device__ __forceinline__ void differentiate(GatedActivation<T, kFormula> gating, Subtile<T>& subtile, int quarter) {
    constexpr int kPairs = kBlockK / kQuad, kOwnPairs = kPairs / kQuarters;
    Fragment<T, kBlockK / kQuarters> gates, ups, activations;
    ldmatrix<false>(gates.pairs, matrix_row_address<false>(first_, 0, quarter));
    ldmatrix<false>(ups.pairs, matrix_row_address<false>(second_, 0, quarter));
#pragma unroll
    for (int index = 0; index < kOwnPairs; ++index) {
      const float weight = weights_[index % 2];
      const float2 gate = unpack_pair<T>(gates.pairs[index]), up = unpack_pair<T>(ups.pairs[index]);
      const float2 gradient = unpack_pair<T>(subtile.pairs[index]);
      const Gated low = gating.backward(gate.x, up.x, weight * gradient.x),
                  high = gating.backward(gate.y, up.y, weight * gradient.y);
      grad_weights_[index % 2] = fmaf(gradient.y, high.out, fmaf(gradient.x, low.out, grad_weights_[index % 2]));
      gates.pairs[index] = pack_pair<T>(low.grad_gate, high.grad_gate);
      ups.pairs[index] = pack_pair<T>(low.grad_up, high.grad_up);
      activations.pairs[index] = pack_pair<T>(weight * low.out, weight * high.out);
    }
    __syncwarp();
    store_fragment(gates, first_, 0, quarter);
    store_fragment(ups, second_, 0, quarter);
#pragma unroll
    for (int index = 0; index < kPairs; ++index) {
      const int from = index + kOwnPairs;
      subtile.pairs[index] = from < kPairs ? subtile.pairs[from % kPairs] : activations.pairs[from % kOwnPairs];
    }
  }

  // A lane makes each vector from four staged gates and their ups.
  __device__ __forceinline__ void write_interleaved(const Place& place) const {
    const Matrix& result = params_.result;
    const int own_row = lane_index() / kLanesInSubtileRow, own_column = lane_index() % kLanesInSubtileRow * kVector / 2;
    T* address = reinterpret_cast<T*>(result.data) + int64_t{place.row + own_row} * result.row_stride +
                 2 * (place.column + own_column);
#pragma unroll 2
    for (int row = own_row; row < own_row + kSubtileRows; row += kRowsAtOnce) {
#pragma unroll
      for (int further = 0; further < kBlockK; further += kBlockK / 2) {
        const int column = own_column + further;
        const uint32_t offset = Staging::offset(row, column / kVector * kVector) + column % kVector * sizeof(T);
        const uint2 gates = smem_at<uint2>(first_.address() + offset), ups = smem_at<uint2>(second_.address() + offset);
        const uint2 low = interleave(gates.x, ups.x), high = interleave(gates.y, ups.y);
        Vector<T>{{low.x, low.y, high.x, high.y}}.store_if(row < place.rows && place.column + column < params_.columns,
                                                           address + 2 * further);
      }
      address += int64_t{kRowsAtOnce} * result.row_stride;
    }
  }

  // A lane sums two adjacent columns of the staged gradients. The rows that do not exist hold zeros.
  __device__ __forceinline__ void write_grad_bias_partials(const Place& place) const {
    const int own_column = 2 * lane_index(), column = place.column + own_column, all_columns = params_.result.columns;
    float2 sums[2] = {};
#pragma unroll 8
    for (int row = 0; row < kSubtileRows; ++row) {
      const uint32_t offset = Staging::offset(row, own_column / kVector * kVector) + own_column % kVector * sizeof(T);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const float2 pair = unpack_pair<T>(smem_at<uint32_t>((part == 0 ? first_ : second_).address() + offset));
        sums[part] = {sums[part].x + pair.x, sums[part].y + pair.y};
      }
    }
    if (place.rows <= 0 || column >= params_.columns) return;
    float* partials =
        params_.grad_bias_partials + int64_t{partial_index(place.expert, place.row, kEpilogueRows)} * all_columns;
    if (params_.is_interleaved) {
      *reinterpret_cast<float4*>(partials + 2 * column) = {sums[0].x, sums[1].x, sums[0].y, sums[1].y};
    } else {
      *reinterpret_cast<float2*>(partials + column) = sums[0];
      if (params_.columns < all_columns) *reinterpret_cast<float2*>(partials + params_.columns + column) = sums[1];
    }
  }

  // Without a gate, part 1 of the preactivation and of its gradient has no columns.
  __device__ __forceinline__ void write_grad_preactivation(const Place& place) const {
    __syncwarp();
    if (params_.is_interleaved) {
      write_interleaved(place);
    } else {
      place.in(params_.result, 0, params_.columns).write(first_);
      place.in(params_.result, 1, params_.columns).write(second_);
    }
    if (params_.grad_bias_partials) write_grad_bias_partials(place);
  }

  __device__ __forceinline__ void write_grad_weight_parts(const Place& place) const {
    float* parts = params_.grad_weight_parts + int64_t{place.column / kBlockK} * params_.routing.slots() + place.row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = warp_reduce(grad_weights_[half], kQuad);
      if (first_column() == 0 && row_in_warp(half) < place.rows) parts[row_in_warp(half)] = sum;
    }
  }

  const GemmParams& params_;
  Staging &first_, &second_;
  float weights_[2] = {}, grad_weights_[2] = {};  // of this thread's rows
};

// Calls `launcher.operator()<T, kGemm, kTransposed>()`.
template <Gemm kGemm = Gemm::kActivation, class Launcher>
cudaError_t with_variant(const GemmParams& params, const Launcher& launcher) {
  if constexpr (kGemm != Gemm::kGradWeight) {
    if (params.gemm != kGemm) return with_variant<static_cast<Gemm>(static_cast<int>(kGemm) + 1)>(params, launcher);
  }
  return with_16_bit_type(params.dtype, [&]<class T>() {
    return params.is_transposed ? launcher.template operator()<T, kGemm, true>()
                                : launcher.template operator()<T, kGemm, false>();
  });
}

}  // namespace torchweld::moe
