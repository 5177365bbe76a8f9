// The gradients of q, k, v, g and beta, from the states that the scans saved. Chunks are independent here.
//
// Tiling:  persistent blocks take one chunk of one key head at a time, and stream the slabs of its value heads, so that
//          the gradients of q and k are summed in registers. No atomics.
// Roles:   the query side and the key side, one warpgroup each, do the same steps on (q, dO) and (k, Z). One thread
//          loads slabs, and another q and k, so that neither waits for the other's buffers.
// Memory:  three stages of 56 KB, q and k 32 KB, two pair matrices 16 KB, factors and gate sums 7 KB.
#include "kernels/common/vector.cuh"
#include "kernels/gated_delta_rule/sm90/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

enum Side { kQuerySide, kKeySide, kSides };

constexpr int kStages = 3;
constexpr int kConsumerWarps = kSides * kWarpgroupWarps;
constexpr int kThreads = (kSides + 1) * kWarpgroupThreads;

__device__ __forceinline__ void sync_sides() { sync_across_branches<1, kSides * kWarpgroupThreads>(); }

// The parts of one head's gate gradient: that of token t sums `through_start` from t on, and `through_end` before t.
struct alignas(8) GateSums {
  float through_start[kConsumerWarps + kSides][kChunk];
  float through_end[kChunk];
  float through_state[kWarpgroupWarps];
};

struct Shared {
  struct Stage {
    ChunkStates states;
    SlabTile upstream[kSides];  // dO and Z
  } stages[kStages];
  KeyTile own[kSides];              // q and k
  PairTile pair_gradients[kSides];  // of Q K^T and of K K^T
  ChunkFactors factors[kStages];
  GateSums gate_sums;
  Ring<kStages> slab_ring, factor_ring;
  Ring<1> own_ring;
};
static_assert(sizeof(Shared) <= kSharedMemoryBytes);

struct Item {
  int batch, chunk, key_head;
  Range value_heads;
};

template <class Visit>
__device__ __forceinline__ void for_each_item(const Params& params, const Workspace& workspace, const Visit& visit) {
  const uint32_t items = params.batch * workspace.chunks * params.key_heads;
  const int group = params.value_heads / params.key_heads;
  for (uint32_t index = blockIdx.x; index < items; index += gridDim.x) {
    const int key_head = index % params.key_heads, rest = index / params.key_heads;
    visit(Item{rest / workspace.chunks, rest % workspace.chunks, key_head, {key_head * group, (key_head + 1) * group}});
  }
}

__device__ __forceinline__ void load_slabs(const Params& params, const Maps& maps, const Workspace& workspace,
                                           Shared& shared) {
  uint32_t head_turn = 0;
  for_each_item(params, workspace, [&](const Item& item) {
    for (int head = item.value_heads.begin; head < item.value_heads.end; ++head, ++head_turn) {
      const int64_t record = workspace.record(item.batch, item.chunk, head);
      Barrier& factors_filled = shared.factor_ring.acquire(head_turn).expecting(sizeof(ChunkFactors));
      load_object(shared.factors[shared.factor_ring.stage(head_turn)], workspace.factors[record], factors_filled);
#pragma unroll 1
      for (int slab = 0; slab < kValueSlabs; ++slab) {
        const uint32_t turn = head_turn * kValueSlabs + slab;
        Barrier& filled = shared.slab_ring.acquire(turn).expecting(sizeof(Shared::Stage));
        Shared::Stage& stage = shared.stages[shared.slab_ring.stage(turn)];
        load_object(stage.states, workspace.states[record][slab], filled);
        view_of(maps.grad_out, params, item.batch)
            .load(stage.upstream[kQuerySide], item.chunk * kChunk, head, filled, slab * kSlab);
        view_of(maps.result, params, item.batch)
            .load(stage.upstream[kKeySide], item.chunk * kChunk, head, filled, slab * kSlab);
      }
    }
  });
}

__device__ __forceinline__ void load_queries_and_keys(const Params& params, const Maps& maps,
                                                      const Workspace& workspace, Shared& shared) {
  uint32_t turn = 0;
  for_each_item(params, workspace, [&](const Item& item) {
    const SpanView q = view_of(maps.q, params, item.batch), k = view_of(maps.k, params, item.batch);
    q.prefetch(item.chunk * kChunk, item.key_head, kKeyDim);
    k.prefetch(item.chunk * kChunk, item.key_head, kKeyDim);
    Barrier& filled = shared.own_ring.acquire(turn++).expecting(sizeof(shared.own));
    q.load(shared.own[kQuerySide], item.chunk * kChunk, item.key_head, filled);
    k.load(shared.own[kKeySide], item.chunk * kChunk, item.key_head, filled);
  });
}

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
      kept[slot] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, kCount);
    }
    return sum_over_quads(kept);
  }
}

template <class T, Side kSide>
class SideWorker {
 public:
  __device__ __forceinline__ SideWorker(const BackwardParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run(const Item& item) {
    shared_.own_ring.wait(item_turn_);
    float inverse_norms[2] = {1, 1};
    if (params_.normalize) normalize_in_place(inverse_norms);

    Accumulator<kKeyDim> gradient{};
    for (int head = item.value_heads.begin; head < item.value_heads.end; ++head, ++head_turn_) {
      add_head(item, head, gradient);
    }
    if (params_.normalize) remove_radial_part(gradient);
    shared_.own_ring.release(item_turn_++);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = item.chunk * kChunk + row_of(half);
      uint4* row = piece_at(kSide == kQuerySide ? params_.grad_q : params_.grad_k, item.batch, token, item.key_head);
      write_row<T>(gradient, half, inverse_norms[half], [&](int column, const uint4& piece) {
        if (token < params_.tokens) row[column / 8] = piece;
      });
    }
  }

 private:
  using Rows = Accumulator<kKeyDim>;
  using Pairs = Accumulator<kChunk>;

  // Calls `visit(value, half, slot)` for this thread's part of q or k, a few registers at a time.
  template <class Visit>
  __device__ __forceinline__ void for_each_own(const Visit& visit) const {
#pragma unroll
    for (int step = 0; step < kKeyDim / 16; ++step) {
      Fragment<T, 16> own;
      load_matrices<false>(own.pairs, matrix_row_address<false>(shared_.own[kSide], warp_row(), step));
#pragma unroll
      for (int index = 0; index < 8; ++index) visit(own(index % 2, index / 2), index % 2, 4 * step + index / 2);
    }
  }

  __device__ __forceinline__ void normalize_in_place(float (&inverse_norms)[2]) const {
    float squares[2] = {};
    for_each_own([&](float value, int half, int) { squares[half] = fmaf(value, value, squares[half]); });
#pragma unroll
    for (int half = 0; half < 2; ++half)
      inverse_norms[half] = rsqrtf(reduce_lanes(squares[half], kQuad) + kNormEpsilon);
    const auto own = load_fragment<T>(shared_.own[kSide], warp_row());
    store_fragment(make_fragment<T, kKeyDim>([&](int half, int slot) { return own(half, slot) * inverse_norms[half]; }),
                   shared_.own[kSide], warp_row());
    fence_for_async_reads();
    sync_sides();
  }

  __device__ __forceinline__ void remove_radial_part(Rows& gradient) const {
    float radial[2] = {};
    for_each_own(
        [&](float value, int half, int slot) { radial[half] = fmaf(value, gradient(half, slot), radial[half]); });
#pragma unroll
    for (float& part : radial) part = reduce_lanes(part, kQuad);
    for_each_own([&](float value, int half, int slot) { gradient(half, slot) -= value * radial[half]; });
  }

  // Adds `factors * term` to the gradient, and its rows' products with q or k to `gate_terms`.
  __device__ __forceinline__ void add_term(Rows& gradient, const Rows& term, const float (&factors)[2],
                                           float (&gate_terms)[2]) const {
    float products[2] = {};
    for_each_own([&](float value, int half, int slot) {
      products[half] = fmaf(value, term(half, slot), products[half]);
      gradient(half, slot) = fmaf(factors[half], term(half, slot), gradient(half, slot));
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) gate_terms[half] = fmaf(factors[half], products[half], gate_terms[half]);
  }

  __device__ __forceinline__ static float state_product(const ChunkStates& states) {
    float sum = 0;
#pragma unroll 2
    for (int first = 0; first < sizeof(StateTile) / 16; first += kWarpgroupThreads) {
      const Floats<8> state = Vector<T>{states.state.pieces[first + thread_in_warpgroup()]}.unpack();
      const Floats<8> gradient = Vector<T>{states.grad_next_state.pieces[first + thread_in_warpgroup()]}.unpack();
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(state[i], gradient[i], sum);
    }
    return sum;
  }

  __device__ __forceinline__ void write_grad_v(const Item& item, int head, int slab, const SlabTile& z,
                                               const ChunkFactors& factors) const {
    const int column = thread_in_warpgroup() % 8 * 8;
#pragma unroll 2
    for (int row = thread_in_warpgroup() / 8; row < kChunk; row += kWarpgroupThreads / 8) {
      Floats<8> values = Vector<T>{z.piece(row, column)}.unpack();
#pragma unroll
      for (float& value : values.values) value *= factors.beta[row];
      const int token = item.chunk * kChunk + row;
      if (token < params_.tokens)
        *piece_at(params_.grad_v, item.batch, token, head, slab * kSlab + column) = Vector<T>::pack(values).bits;
    }
  }

  __device__ __forceinline__ void add_head(const Item& item, int head, Rows& gradient) {
    const ChunkFactors& factors = shared_.factors[shared_.factor_ring.wait(head_turn_)];
    GateSums& sums = shared_.gate_sums;
    float of_pairs[2], of_state[2], of_next_state[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float beta = factors.beta[row_of(half)], log2_decay = factors.log2_decay[row_of(half)];
      of_pairs[half] = kSide == kQuerySide ? params_.scale : -beta;
      of_state[half] = of_pairs[half] * fast_exp2(log2_decay);
      of_next_state[half] = beta * fast_exp2(factors.log2_decay[kChunk - 1] - log2_decay);
    }

    Pairs upstream_deltas{};
    float through_start[2] = {}, through_end[2] = {}, through_state = 0;
#pragma unroll 1
    for (int slab = 0; slab < kValueSlabs; ++slab) {
      const uint32_t turn = head_turn_ * kValueSlabs + slab;
      const Shared::Stage& stage = shared_.stages[shared_.slab_ring.wait(turn)];
      Rows term;
      multiply<T>(term, rows(stage.upstream[kSide]), columns(stage.states.state));
      multiply_add<T>(upstream_deltas, rows(stage.upstream[kSide]), rows(stage.states.deltas));
      if constexpr (kSide == kQuerySide) {
        through_state += state_product(stage.states);
        write_grad_v(item, head, slab, stage.upstream[kKeySide], factors);
      }
      finish(term, upstream_deltas);
      if constexpr (kSide == kKeySide) {
        add_term(gradient, term, of_state, through_start);
        multiply<T>(term, rows(stage.states.deltas), columns(stage.states.grad_next_state));
        finish(term);
      }
      shared_.slab_ring.release(turn);
      add_term(gradient, term, kSide == kKeySide ? of_next_state : of_state,
               kSide == kKeySide ? through_end : through_start);
    }

    Pairs products;
    multiply<T>(products, rows(shared_.own[kSide]), rows(shared_.own[kKeySide]));
    finish(products);
    float column_sums[Pairs::kSlots] = {}, diagonal[2] = {};
    upstream_deltas.for_each([&](float& value, int half, int slot) {
      const int row = row_of(half), column = column_of(slot);
      const float weight =
          of_pairs[half] * factors.beta[column] * fast_exp2(factors.log2_decay[row] - factors.log2_decay[column]);
      const float gated = column < row + (kSide == kQuerySide) ? value * weight : 0.f;
      const float gate_term = column < row ? gated * products(half, slot) : 0.f;
      through_start[half] += gate_term;
      column_sums[slot] -= gate_term;
      diagonal[half] = column == row ? value : diagonal[half];
      value = gated;
    });

    sync_sides();  // the previous head's pair gradients and sums have been read
    store_fragment(to_fragment<T>(upstream_deltas), shared_.pair_gradients[kSide], warp_row());
    fence_for_async_reads();
    reinterpret_cast<float2*>(sums.through_start[threadIdx.x / kWarpSize])[lane_index()] = sum_over_quads(column_sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half), token = item.chunk * kChunk + row;
      const bool writes = lane_index() % kQuad == 0;
      const float start = reduce_lanes(through_start[half], kQuad);
      if (writes) sums.through_start[kConsumerWarps + kSide][row] = start;
      if constexpr (kSide == kKeySide) {
        const float end = reduce_lanes(through_end[half], kQuad), grad_beta = reduce_lanes(diagonal[half], kQuad);
        if (writes) sums.through_end[row] = end;
        if (writes && token < params_.tokens)
          store(params_.grad_beta, gate_index(params_, item.batch, token, head), grad_beta);
      }
    }
    if constexpr (kSide == kQuerySide) {
      through_state = reduce_lanes(through_state);
      if (lane_index() == 0) sums.through_state[warp_in_warpgroup()] = through_state;
    }
    sync_sides();
    if (kSide == kQuerySide && warp_in_warpgroup() == 0) write_grad_g(item, head, sums, factors);
    shared_.factor_ring.release(head_turn_);
    add_pairs(gradient);
  }

  // One warp, two tokens a lane. The shorter formula from q . dq - v . dv cancels badly under strong decay.
  __device__ __forceinline__ void write_grad_g(const Item& item, int head, const GateSums& sums,
                                               const ChunkFactors& factors) const {
    const int row = 2 * lane_index();
    float2 start{};
    for (const auto& part : sums.through_start) start = {start.x + part[row], start.y + part[row + 1]};
    float state = 0;
    for (const float part : sums.through_state) state += part;
    const float shared_by_both = sum_before<true>(start.x + start.y) + start.y +
                                 sum_before(sums.through_end[row] + sums.through_end[row + 1]) +
                                 state * factors.chunk_decay();
    const float gradients[] = {shared_by_both + start.x, shared_by_both + sums.through_end[row]};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int token = item.chunk * kChunk + row + which;
      if (token >= params_.tokens) continue;
      store(params_.grad_g, gate_index(params_, item.batch, token, head),
            gradients[which] * factors.gate_slope[row + which]);
    }
  }

  __device__ __forceinline__ void add_pairs(Rows& gradient) const {
    const KeyTile &q = shared_.own[kQuerySide], &k = shared_.own[kKeySide];
    multiply_add<T>(gradient, rows(shared_.pair_gradients[kSide]), columns(k));
    if constexpr (kSide == kKeySide) {
      multiply_add<T>(gradient, columns(shared_.pair_gradients[kKeySide]), columns(k));
      multiply_add<T>(gradient, columns(shared_.pair_gradients[kQuerySide]), columns(q));
    }
    finish(gradient);
  }

  const BackwardParams& params_;
  Shared& shared_;
  uint32_t item_turn_ = 0, head_turn_ = 0;
};

template <class T, Side kSide>
__device__ __forceinline__ void work(const BackwardParams& params, const Workspace& workspace, Shared& shared) {
  SideWorker<T, kSide> worker(params, shared);
  for_each_item(params, workspace, [&](const Item& item) { worker.run(item); });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    chunk_gradients(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps,
                    const __grid_constant__ Workspace workspace) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.slab_ring.init(kConsumerWarps);
    shared.factor_ring.init(kConsumerWarps);
    shared.own_ring.init(kConsumerWarps);
  }
  publish_barriers();

  const int warpgroup = warpgroup_index();
  if (warpgroup == kSides) {
    shrink_registers<40>();
    const int warp = uniform(warp_in_warpgroup());
    if (warp == 0 && elect_one()) load_slabs(params, maps, workspace, shared);
    if (warp == 1 && elect_one()) load_queries_and_keys(params, maps, workspace, shared);
  } else {
    grow_registers<232>();
    if (warpgroup == kQuerySide) {
      work<T, kQuerySide>(params, workspace, shared);
    } else {
      work<T, kKeySide>(params, workspace, shared);
    }
  }
}

}  // namespace

cudaError_t launch_gradients(const BackwardParams& params, const Maps& maps, const Workspace& workspace,
                             cudaStream_t stream) {
  const int64_t items = int64_t{params.batch} * workspace.chunks * params.key_heads;
  const Grid grid{std::min<int64_t>(items, params.gpu.multiprocessors), kThreads, sizeof(Shared)};
  return with_16_bit_type(params.dtype,
                          [&]<class T>() { return launch(chunk_gradients<T>, grid, stream, params, maps, workspace); });
}

}  // namespace torchweld::gated_delta_rule
