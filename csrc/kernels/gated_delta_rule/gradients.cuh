// The gradients of q, k, v, g and beta, from the states that the scans saved. Chunks are independent here.
//
// Tiling:  gradient_pipeline.cuh hands a block all value heads of a key head, so the gradients of q and k are summed in
//          registers, without atomics.
// Roles:   the two consumer warpgroups, the query side and the key side, run the same steps on (q, dO) and (k, Z).
//          They also run the same code, since two copies of it would not fit the instruction cache.
// Memory:  the sides exchange the gradients of their pairs and their parts of the gate's gradient.
#pragma once

#include "kernels/gated_delta_rule/gradient_pipeline.cuh"

namespace torchweld::gated_delta_rule {
namespace {

// The parts of one head's gate gradient: that of token t sums `through_start` from t on, and `through_end` before t.
struct alignas(8) GateSums {
  float through_start[kConsumerWarps + kSides][kChunk];
  float through_end[kChunk];
  float through_state[kWarpgroupWarps];
};

struct SideExchange {
  PairTile pair_gradients[kSides];  // of Q K^T and of K K^T
  GateSums gate_sums;
};

template <int kKeyDim>
using SideStorage = GradientStorage<kKeyDim, Gating::kHead, SideExchange>;

// Sums 16 values a thread over the 8 quads of a warp. Lane l is left with columns 2 l and 2 l + 1.
template <int kCount>
__device__ __forceinline__ float2 sum_over_quads(const float (&values)[kCount]) {
  if constexpr (kCount == 2) {
    return {values[0], values[1]};
  } else {
    const bool upper = lane_index() & kCount;
    float kept[kCount / 2];
#pragma unroll
    for (int slot = 0; slot < kCount / 2; ++slot) {
      const float low = values[slot], high = values[slot + kCount / 2];
      kept[slot] = (upper ? high : low) + __shfl_xor_sync(kFullWarpMask, upper ? low : high, kCount);
    }
    return sum_over_quads(kept);
  }
}

// The diagonal's numbers in this thread's two rows, or zeros if another thread of its quad has them. The compiler would
// turn plain conditionals into a run-time index.
__device__ __forceinline__ float2 diagonal_of(const Accumulator<kChunk>& square) {
  const int distance = row_of(0) - first_column();
  float2 diagonal{};
#pragma unroll
  for (int group = 0; group < square.kSlots / 2; ++group) {
    const int slot = group / 2 * 4 + group % 2;  // the second row's column is eight further on
    asm("{ .reg .pred p; setp.eq.s32 p, %4, %5; selp.f32 %0, %2, %0, p; selp.f32 %1, %3, %1, p; }"
        : "+f"(diagonal.x), "+f"(diagonal.y)
        : "f"(square(0, slot)), "f"(square(1, slot + 2)), "r"(distance), "r"(column_distance(slot)));
  }
  return diagonal;
}

template <class T, int kKeyDim>
class SideWorker {
  using SharedStorage = SideStorage<kKeyDim>;
  static constexpr int kPart = SharedStorage::kPart;

 public:
  __device__ __forceinline__ SideWorker(const BackwardParams& params, const GradientLoader<SharedStorage>& loader,
                                        Side side)
      : params_(params), loader_(loader), smem_(loader.smem), side_(side) {}

  __device__ __forceinline__ void run() {
    loader_.consume_items([&](const Item& item, uint32_t iteration) {
      item_iteration_ = iteration;
      run(item);
    });
  }

 private:
  using Rows = Accumulator<kKeyDim>;
  using Term = Accumulator<kPart>;
  using Pairs = Accumulator<kChunk>;

  __device__ __forceinline__ KeyTile<kKeyDim>& own(Side side) const {
    return smem_.own[smem_.own_pipeline.stage(item_iteration_)][side];
  }

  __device__ __forceinline__ void run(const Item& item) {
    smem_.own_pipeline.wait(item_iteration_);
    float inverse_norms[2] = {1, 1};
    if (params_.normalize) normalize_in_place(inverse_norms);

    Accumulator<kKeyDim> gradient{};
    for (int head = item.value_heads.begin; head < item.value_heads.end; ++head, ++head_iteration_) {
      add_head(item, head, gradient);
    }
    if (params_.normalize) remove_radial_part(gradient);
    smem_.own_pipeline.release(item_iteration_);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4* row = vector_at(side_ == kQuerySide ? params_.grad_q : params_.grad_k, item.span.batch,
                             item.span.first + row_of(half), item.key_head);
      write_row<T>(gradient, half, inverse_norms[half], [&](int column, const uint4& vector) {
        if (row_of(half) < item.span.length && column < params_.sizes.key_dim) row[column / 8] = vector;
      });
    }
  }

  // Calls `visit(value, half, slot)` for this thread's share of some columns of q or k, a few registers at a time.
  template <int kColumns = kKeyDim, class Visit>
  __device__ __forceinline__ void for_each_own(const Visit& visit, int first = 0) const {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      Fragment<T, 16> square;
      ldmatrix<false>(square.pairs, matrix_row_address<false>(own(side_), warp_row(), first / 16 + step));
#pragma unroll
      for (int index = 0; index < 8; ++index) visit(square(index % 2, index / 2), index % 2, 4 * step + index / 2);
    }
  }

  __device__ __forceinline__ void normalize_in_place(float (&inverse_norms)[2]) const {
    float squares[2] = {};
    for_each_own([&](float value, int half, int) { squares[half] = fmaf(value, value, squares[half]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) inverse_norms[half] = rsqrtf(warp_reduce(squares[half], kQuad) + kNormEpsilon);
    const auto given = load_fragment<T>(own(side_), warp_row());
    __syncwarp();
    store_fragment(
        make_fragment<T, kKeyDim>([&](int half, int slot) { return given(half, slot) * inverse_norms[half]; }),
        own(side_), warp_row());
    fence_proxy_async();
    sync_sides();
  }

  __device__ __forceinline__ void remove_radial_part(Rows& gradient) const {
    float radial[2] = {};
    for_each_own(
        [&](float value, int half, int slot) { radial[half] = fmaf(value, gradient(half, slot), radial[half]); });
#pragma unroll
    for (float& part : radial) part = warp_reduce(part, kQuad);
    for_each_own([&](float value, int half, int slot) { gradient(half, slot) -= value * radial[half]; });
  }

  // Adds `factors * term` to one part of the gradient, and its rows' products with q or k to `gate_terms`.
  __device__ __forceinline__ void add_term(Rows& gradient, int part, const Term& term, const float (&factors)[2],
                                           float (&gate_terms)[2]) const {
    float products[2] = {};
    const auto add = [&](float value, int half, int slot) {
      float& sum = gradient(half, part * Term::kSlots + slot);
      products[half] = fmaf(value, term(half, slot), products[half]);
      sum = fmaf(factors[half], term(half, slot), sum);
    };
    for_each_own<kPart>(add, part * kPart);
#pragma unroll
    for (int half = 0; half < 2; ++half) gate_terms[half] = fmaf(factors[half], products[half], gate_terms[half]);
  }

  // This thread's share of sum(S * D), over the value blocks `states(0)` to `states(kCount - 1)`.
  template <int kCount, class States>
  __device__ __forceinline__ static float state_product(const States& states) {
    if constexpr (kHopper && SharedStorage::kParts == 1) {
      // It is the trace of a GEMM. Loading the states instead would wait for the other side's GEMMs, and take longer.
      Pairs products;
      wgmma<T>(products, rows(states(0).state), rows(states(0).grad_next_state));
#pragma unroll
      for (int index = 1; index < kCount; ++index)
        wgmma_accumulate<T>(products, rows(states(index).state), rows(states(index).grad_next_state));
      wgmma_wait(products);
      const float2 diagonal = diagonal_of(products);
      return diagonal.x + diagonal.y;
    } else {
      // Taken as an mma's operands, each quad's numbers are multiplied on a diagonal.
      static_assert(kCount == 1);
      float low[4] = {}, high[4] = {};
#pragma unroll(kKeyDim < 256 ? 8 : 1)
      for (int first = 0; first < sizeof(states(0).state) / 16; first += kWarpgroupThreads) {
        const uint4 state = states(0).state.vectors[first + thread_in_warpgroup()];
        const uint4 gradient = states(0).grad_next_state.vectors[first + thread_in_warpgroup()];
        mma<T>(low, {state.x, state.z, state.y, state.w}, gradient.x, gradient.y);
        mma<T>(high, {state.x, state.z, state.y, state.w}, gradient.z, gradient.w);
      }
      return on_diagonal(low[0] + high[2], low[1] + high[3]);
    }
  }

  // What scales the terms of this thread's two tokens, in one head.
  struct RowFactors {
    float of_pairs[2], of_state[2], of_next_state[2];
    bool lacks_grad_v;

    __device__ __forceinline__ RowFactors(const ChunkFactors& factors, float scale, Side side) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float beta = factors.beta[row_of(half)], log2_decay = factors.log2_decay[row_of(half)];
        of_pairs[half] = side == kQuerySide ? scale : -missing<T>(beta);
        of_state[half] = of_pairs[half] * fast_exp2(log2_decay);
        of_next_state[half] = beta * fast_exp2(factors.log2_decay[kChunk - 1] - log2_decay);
      }
      lacks_grad_v = !has_grad_v<T>(factors.beta);
    }
  };

  // This thread's share of one head's sums.
  struct HeadSums {
    Pairs upstream_deltas{};
    float through_start[2] = {}, through_end[2] = {}, through_state = 0;
    float columns[Pairs::kSlots] = {};  // of the pairs' gate terms
  };

  __device__ __forceinline__ void add_head(const Item& item, int head, Rows& gradient) {
    if constexpr (!kHopper) loader_.load_factors(item, head, head_iteration_);
    const ChunkFactors& factors = smem_.factors[smem_.factor_pipeline.wait(head_iteration_)];
    GateSums& sums = smem_.buffers.exchanged.gate_sums;
    const RowFactors own_factors(factors, params_.scale, side_);
    HeadSums found;

    constexpr int kTogether = kHopper && SharedStorage::kParts == 1 ? 2 : 1;
    const int value_blocks = params_.sizes.value_blocks();
#pragma unroll 1
    for (int value_block = 0; value_block + kTogether <= value_blocks; value_block += kTogether)
      take_value_blocks<kTogether>(item, head, value_block, factors, own_factors, gradient, found);
    if (value_blocks % kTogether != 0)
      take_value_blocks<1>(item, head, value_blocks - 1, factors, own_factors, gradient, found);
    const float2 diagonal = diagonal_of(found.upstream_deltas);
    gate_pairs(factors, own_factors, found);

    sync_sides();  // whatever the exchange overwrites has been read
    store_fragment(to_fragment<T>(found.upstream_deltas), smem_.buffers.exchanged.pair_gradients[side_], warp_row());
    fence_proxy_async();
    share_gate_sums(found, sums);
    sync_sides();

    const auto& pair_gradients = smem_.buffers.exchanged.pair_gradients;
    if (side_ == kQuerySide) {
      wgmma_accumulate<T>(gradient, rows(pair_gradients[kQuerySide]), columns(own(kKeySide)));
      if (uniform(warp_in_warpgroup()) == 0) write_grad_g(item, head, sums, factors);
      wgmma_wait(gradient);
    } else {
      wgmma_accumulate<T>(gradient, rows(pair_gradients[kKeySide]), columns(own(kKeySide)));
      wgmma_accumulate<T>(gradient, columns(pair_gradients[kKeySide]), columns(own(kKeySide)));
      wgmma_accumulate<T>(gradient, columns(pair_gradients[kQuerySide]), columns(own(kQuerySide)));
      write_grad_beta(item, head, factors, diagonal);
      wgmma_wait(gradient);
    }
    smem_.factor_pipeline.release(head_iteration_);
  }

  // Value blocks that are taken together share the passes over a term. The sides take turns at the tensor cores: one
  // adds a term while the other computes its second product.
  template <int kCount>
  __device__ __forceinline__ void take_value_blocks(const Item& item, int head, int value_block,
                                                    const ChunkFactors& factors, const RowFactors& own_factors,
                                                    Rows& gradient, HeadSums& found) {
    if constexpr (!kHopper) {
      loader_.load_values(item, head, value_block, value_iteration_);
      loader_.load_part(item, head, value_block, 0, 0);
    }
    const auto tokens = [&](int index) -> auto& {
      return smem_.buffers.streamed.value_blocks[smem_.value_pipeline.stage(value_iteration_ + index)];
    };
#pragma unroll
    for (int part = 0; part < SharedStorage::kParts; ++part) {
      const auto iteration = [&](int index) { return (value_iteration_ + index) * SharedStorage::kParts + part; };
      const auto states = [&](int index) -> auto& {
        return smem_.buffers.streamed.parts[smem_.part_pipeline.stage(iteration(index))];
      };
      const auto release = [&] {
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
          smem_.part_pipeline.release(iteration(index));
          if (part == SharedStorage::kParts - 1) smem_.value_pipeline.release(value_iteration_ + index);
        }
      };
      if (!kHopper && part > 0) loader_.load_part(item, head, value_block, part, iteration(0));
      Term term;
      const auto add_product = [&](int index, const ValueTile& left, const auto& right) {
        index == 0 ? wgmma<T>(term, rows(left), columns(right)) : wgmma_accumulate<T>(term, rows(left), columns(right));
      };
#pragma unroll
      for (int index = 0; index < kCount; ++index) {
        const ValueTile& upstream = tokens(index).upstream[side_];
        if (part == 0) smem_.value_pipeline.wait(value_iteration_ + index);
        smem_.part_pipeline.wait(iteration(index));
        add_product(index, upstream, states(index).state);
        if (part == 0) wgmma_accumulate<T>(found.upstream_deltas, rows(upstream), rows(tokens(index).deltas));
      }
      wgmma_wait(term, found.upstream_deltas);
      if (side_ == kQuerySide) {
        found.through_state += state_product<kCount>(states);
        if (part == 0 && own_factors.lacks_grad_v) [[unlikely]] {
#pragma unroll 1
          for (int index = 0; index < kCount; ++index) {
            write_grad_v<T, (kKeyDim < 256 ? 2 : 1)>(params_, item.span, opaque(head), value_block + index,
                                                     tokens(index).upstream[kKeySide], factors.beta);
          }
        }
        release();
      }
      add_term(gradient, part, term, own_factors.of_state, found.through_start);
      if (side_ == kKeySide) {
#pragma unroll
        for (int index = 0; index < kCount; ++index)
          add_product(index, tokens(index).deltas, states(index).grad_next_state);
        wgmma_wait(term);
        release();
        add_term(gradient, part, term, own_factors.of_next_state, found.through_end);
      }
    }
    value_iteration_ += kCount;
  }

  // Turns `upstream_deltas` into the gradient of this side's pairs.
  __device__ __forceinline__ void gate_pairs(const ChunkFactors& factors, const RowFactors& own_factors,
                                             HeadSums& found) const {
    Pairs products;
    wgmma<T>(products, rows(own(side_)), rows(own(kKeySide)));
    wgmma_wait(products);
    found.upstream_deltas.for_each([&](float& value, int half, int slot) {
      const int row = row_of(half), column = column_of(slot);
      const float weight = own_factors.of_pairs[half] * factors.beta[column] *
                           fast_exp2(factors.log2_decay[row] - factors.log2_decay[column]);
      const float gated = column < row + (side_ == kQuerySide) ? value * weight : 0.f;
      const float gate_term = column < row ? gated * products(half, slot) : 0.f;
      found.through_start[half] += gate_term;
      found.columns[slot] -= gate_term;
      value = gated;
    });
  }

  __device__ __forceinline__ void share_gate_sums(const HeadSums& found, GateSums& sums) const {
    reinterpret_cast<float2*>(sums.through_start[threadIdx.x / kWarpSize])[lane_index()] =
        sum_over_quads(found.columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      const bool writes = lane_index() % kQuad == 0;
      const float start = warp_reduce(found.through_start[half], kQuad);
      if (writes) sums.through_start[kConsumerWarps + side_][row] = start;
      const float end = warp_reduce(found.through_end[half], kQuad);
      if (writes && side_ == kKeySide) sums.through_end[row] = end;
    }
    if (side_ == kQuerySide) {
      const float state = warp_reduce(found.through_state);
      if (lane_index() == 0) sums.through_state[warp_in_warpgroup()] = state;
    }
  }

  // From the diagonal of Z U^T, for the thread that holds it.
  __device__ __forceinline__ void write_grad_beta(const Item& item, int head, const ChunkFactors& factors,
                                                  float2 diagonal) const {
    if (!holds_diagonal()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const int row = row_of(half); row < item.span.length)
        store(params_.grad_beta, params_.gate_index(item.span, row, head),
              grad_beta_from<T>(half == 0 ? diagonal.x : diagonal.y, factors.beta[row]));
    }
  }

  // One warp, two tokens a lane. The shorter formula from q . dq - v . dv cancels badly under strong decay.
  __device__ __forceinline__ void write_grad_g(const Item& item, int head, const GateSums& sums,
                                               const ChunkFactors& factors) const {
    const int row = 2 * lane_index();
    float2 start{};
    for (const auto& part : sums.through_start) start = {start.x + part[row], start.y + part[row + 1]};
    float state = 0;
    for (const float part : sums.through_state) state += part;
    const float shared_by_both = warp_exclusive_sum<true>(start.x + start.y) + start.y +
                                 warp_exclusive_sum(sums.through_end[row] + sums.through_end[row + 1]) +
                                 state * factors.chunk_decay();
    const float gradients[] = {shared_by_both + start.x, shared_by_both + sums.through_end[row]};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (row + which >= item.span.length) continue;
      store(params_.grad_g, params_.gate_index(item.span, row + which, head),
            gradients[which] * factors.gate_slope[row + which]);
    }
  }

  const BackwardParams& params_;
  const GradientLoader<SharedStorage>& loader_;
  SharedStorage& smem_;
  const Side side_;
  uint32_t item_iteration_ = 0, head_iteration_ = 0, value_iteration_ = 0;
};

template <class T, int kKeyDim>
__global__ void __launch_bounds__(kGradientThreads, 1)
    chunk_gradients(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps) {
  run_gradient_block<SideStorage<kKeyDim>>(
      params, maps, [&](Side side, const auto& loader) { SideWorker<T, kKeyDim>(params, loader, side).run(); });
}

template <class T, int kKeyDim>
cudaError_t launch_gradients(const BackwardParams& params, const Maps& maps, cudaStream_t stream) {
  return launch(chunk_gradients<T, kKeyDim>, gradient_grid<SideStorage<kKeyDim>>(params), stream, params, maps);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
