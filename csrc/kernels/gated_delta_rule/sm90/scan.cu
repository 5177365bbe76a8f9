// The sequential part of the delta rule: a state carried from chunk to chunk in registers.
//
// Tiling:  a block for each sequence and value head or, while that leaves SMs idle, for each slab of 64 value columns.
//          Everything is transposed, so that a warpgroup's 64 rows are value columns: each product then takes its left
//          operand from registers, and warpgroups exchange nothing. Backward runs two scans side by side.
// Roles:   one thread loads chunks; one warpgroup for each slab computes, and its first thread stores.
// Memory:  three stages of 58 KB for one slab or two of 66 KB for two; 24 KB for each slab's outgoing tiles.
#include "kernels/gated_delta_rule/sm90/chunks.cuh"

namespace torchweld::gated_delta_rule {
namespace {

enum class Scan { kOutputs, kStates, kStateGradients };

template <int kSlabs>
struct Shared {
  static constexpr int kStages = kSlabs == 1 ? 3 : 2;

  struct Stage {
    KeyTile q, k;
    SlabTile values[kSlabs];  // v, or the gradient of out
    ChunkMatrices matrices;
  } stages[kStages];
  struct Outgoing {
    StateTile state;
    SlabTile tokens;
  } outgoing[kSlabs];
  ChunkFactors factors[kStages];
  Ring<kStages> ring;
};
static_assert(sizeof(Shared<1>) <= kSharedMemoryBytes && sizeof(Shared<2>) <= kSharedMemoryBytes);

using State = Accumulator<kKeyDim>;
using Tokens = Accumulator<kChunk>;

template <class T, int kSlabs>
class Scanner {
 public:
  __device__ __forceinline__ Scanner(const Params& params, const Maps& maps, const Workspace& workspace, uint32_t block)
      : params_(params), maps_(maps), workspace_(workspace), shared_(dynamic_shared<Shared<kSlabs>>()) {
    constexpr int kBlocksPerHead = kValueSlabs / kSlabs;
    first_slab_ = block % kBlocksPerHead * kSlabs;
    head_ = block / kBlocksPerHead % params.value_heads;
    batch_ = block / kBlocksPerHead / params.value_heads;
    warpgroup_ = warpgroup_index();
  }

  // `entering` and `leaving` are the states, or state gradients, at the two ends of the scan. Either may be null.
  template <Scan kScan>
  __device__ __forceinline__ void run(const float* entering, float* leaving) {
    if (threadIdx.x == 0) shared_.ring.init(kSlabs * kWarpgroupWarps);
    publish_barriers();
    if (warpgroup_ == kSlabs) {
      if constexpr (kSlabs > 1) shrink_registers<40>();
      if (uniform(warp_in_warpgroup()) == 0 && elect_one()) load_chunks<kScan>();
    } else {
      if constexpr (kSlabs > 1) grow_registers<232>();
      State state{};
      if (entering) {
        const float* mine = entering + first_state_index();
        state.for_each([&](float& value, int half, int slot) { value = mine[state_distance(half, slot)]; });
      }
      for (int turn = 0; turn < workspace_.chunks; ++turn) {
        const int stage = shared_.ring.wait(turn);
        finish(state);  // nothing is pending, but without this ptxas waits again in the middle of the step
        if constexpr (kScan == Scan::kStateGradients) {
          step_back(state, stage, chunk_at<kScan>(turn));
        } else {
          step_on<kScan>(state, stage, turn);
        }
        shared_.ring.release(turn);
      }
      if (leaving) {
        float* mine = leaving + first_state_index();
        state.for_each([&](float value, int half, int slot) { mine[state_distance(half, slot)] = value; });
      }
      if (thread_in_warpgroup() == 0) wait_for_store_sources();
    }
  }

 private:
  template <Scan kScan>
  __device__ __forceinline__ int chunk_at(int turn) const {
    return kScan == Scan::kStateGradients ? workspace_.chunks - 1 - turn : turn;
  }

  __device__ __forceinline__ int slab() const { return first_slab_ + warpgroup_; }

  __device__ __forceinline__ int64_t first_state_index() const {
    const int64_t matrix = (int64_t{batch_} * params_.value_heads + head_) * kKeyDim * kValueDim;
    return matrix + (first_column() * kValueDim + slab() * kSlab + row_of(0));
  }

  __device__ __forceinline__ static int state_distance(int half, int slot) {
    return column_distance(slot) * kValueDim + 8 * half;
  }

  __device__ __forceinline__ ChunkStates& saved(int chunk) const {
    return workspace_.states[workspace_.record(batch_, chunk, head_)][slab()];
  }

  template <Scan kScan>
  __device__ __forceinline__ void load_chunks() {
    constexpr bool kNeedsQueries = kScan != Scan::kStates;
    constexpr int kBytes =
        sizeof(shared_.stages[0]) + sizeof(ChunkFactors) - !kNeedsQueries * (sizeof(KeyTile) + sizeof(PairTile));
    const SpanView q = view_of(maps_.q, params_, batch_), k = view_of(maps_.k, params_, batch_);
    const SpanView values = view_of(kScan == Scan::kStateGradients ? maps_.grad_out : maps_.v, params_, batch_);
    const int key_head = head_ / (params_.value_heads / params_.key_heads);

#pragma unroll 1
    for (int turn = 0; turn < workspace_.chunks; ++turn) {
      const int chunk = chunk_at<kScan>(turn), token = chunk * kChunk;
      const int64_t record = workspace_.record(batch_, chunk, head_);
      Barrier& filled = shared_.ring.acquire(turn).expecting(kBytes);
      auto& stage = shared_.stages[shared_.ring.stage(turn)];
      k.load(stage.k, token, key_head, filled);
      for (int index = 0; index < kSlabs; ++index)
        values.load(stage.values[index], token, head_, filled, (first_slab_ + index) * kSlab);
      load_object(shared_.factors[shared_.ring.stage(turn)], workspace_.factors[record], filled);
      load_object(stage.matrices.solve, workspace_.matrices[record].solve, filled);
      if constexpr (kNeedsQueries) {
        q.load(stage.q, token, key_head, filled);
        load_object(stage.matrices.scores, workspace_.matrices[record].scores, filled);
      }
    }
  }

  // Has `store` send off the tile just written. Callers alternate between two tiles: once this returns, the other is
  // free.
  template <class Store>
  __device__ __forceinline__ void send(const Store& store) const {
    fence_for_async_reads();
    if (thread_in_warpgroup() == 0) wait_for_store_sources();
    sync_warpgroups(1 + warpgroup_, 1);
    if (thread_in_warpgroup() == 0) {
      store();
      commit_stores();
    }
  }

  __device__ __forceinline__ void send_result(const Tokens& tokens, SlabTile& tile, int chunk) const {
    store_fragment<true>(to_fragment<T>(tokens), tile, warp_row());
    send([&] { view_of(maps_.result, params_, batch_).store(tile, chunk * kChunk, head_, slab() * kSlab); });
  }

  template <class Factor>
  __device__ __forceinline__ static Fragment<T, kChunk> scaled(const Tokens& tokens, const Factor& factor) {
    return make_fragment<T, kChunk>([&](int half, int slot) { return tokens(half, slot) * factor(slot); });
  }

  __device__ __forceinline__ static void decay(State& state, const ChunkFactors& factors) {
    const float factor = factors.chunk_decay();
    state.for_each([&](float& value, int, int) { value *= factor; });
  }

  template <Scan kScan>
  __device__ __forceinline__ void step_on(State& state, int stage_index, int chunk) {
    constexpr bool kOutputs = kScan == Scan::kOutputs;
    const auto& stage = shared_.stages[stage_index];
    const ChunkFactors& factors = shared_.factors[stage_index];
    auto& outgoing = shared_.outgoing[warpgroup_];

    const auto rounded_state = to_fragment<T>(state);
    if constexpr (!kOutputs) store_fragment(rounded_state, outgoing.state, warp_row());
    Tokens deltas, out;
    multiply<T>(deltas, rounded_state, rows(stage.k));
    if constexpr (kOutputs) {
      multiply<T>(out, rounded_state, rows(stage.q));
    } else {
      send([&] { store_object(saved(chunk).state, outgoing.state); });
    }
    decay(state, factors);
    const auto values = load_fragment<T, true>(stage.values[warpgroup_], warp_row());
    const PerColumn<kChunk> beta(factors.beta), from_start(factors.key_from_start);

    finish<kOutputs ? 1 : 0>(deltas);
    deltas.for_each([&](float& value, int half, int slot) { value = values(half, slot) - value * from_start[slot]; });
    multiply_add<T>(deltas, scaled(deltas, [&](int slot) { return -beta[slot]; }), rows(stage.matrices.solve));
    if constexpr (kOutputs) {
      const PerColumn<kChunk> query_from_start(factors.query_from_start);
      finish<1>(out);
      out.for_each([&](float& value, int, int slot) { value *= query_from_start[slot]; });
    }
    const PerColumn<kChunk> to_end(factors.key_to_end);

    finish(deltas);
    if constexpr (kOutputs) {
      multiply_add<T>(out, scaled(deltas, [&](int slot) { return beta[slot]; }), rows(stage.matrices.scores));
    }
    multiply_add<T>(state, scaled(deltas, [&](int slot) { return beta[slot] * to_end[slot]; }), columns(stage.k));
    if constexpr (kOutputs) {
      finish<1>(out);
      send_result(out, outgoing.state.slab(chunk % 2), chunk);
    } else {
      store_fragment<true>(to_fragment<T>(deltas), outgoing.tokens, warp_row());
      send([&] { store_object(saved(chunk).deltas, outgoing.tokens); });
    }
    finish(state);
  }

  // With D the gradient of the leaving state:  Y = P^T dO + exp(c_last - c) K D,  Z = Y - M^T (b Y),
  // D_entering = exp(c_last) D + Q^T (exp(c) dO) - K^T (exp(c) b Z).  Z waits in v's gradient, which is b Z.
  __device__ __forceinline__ void step_back(State& grad_state, int stage_index, int chunk) {
    const auto& stage = shared_.stages[stage_index];
    const ChunkFactors& factors = shared_.factors[stage_index];
    auto& outgoing = shared_.outgoing[warpgroup_];

    const auto rounded_state = to_fragment<T>(grad_state);
    store_fragment(rounded_state, outgoing.state, warp_row());
    Tokens z;
    multiply<T>(z, rounded_state, rows(stage.k));
    send([&] { store_object(saved(chunk).grad_next_state, outgoing.state); });
    decay(grad_state, factors);
    const auto grad_out = load_fragment<T, true>(stage.values[warpgroup_], warp_row());
    const PerColumn<kChunk> to_end(factors.key_to_end);

    finish(z);
    z.for_each([&](float& value, int, int slot) { value *= to_end[slot]; });
    multiply_add<T>(z, grad_out, columns(stage.matrices.scores));
    const PerColumn<kChunk> query_from_start(factors.query_from_start), beta(factors.beta);
    multiply_add<T>(grad_state, make_fragment<T, kChunk>([&](int half, int slot) {
                      return grad_out(half, slot) * query_from_start[slot];
                    }),
                    columns(stage.q));

    finish<1>(z);
    multiply_add<T>(z, scaled(z, [&](int slot) { return -beta[slot]; }), columns(stage.matrices.solve));
    const PerColumn<kChunk> from_start(factors.key_from_start);

    finish(z, grad_state);
    multiply_add<T>(grad_state, scaled(z, [&](int slot) { return -beta[slot] * from_start[slot]; }), columns(stage.k));
    send_result(z, outgoing.tokens, chunk);
    finish(grad_state);
  }

  const Params& params_;
  const Maps& maps_;
  const Workspace& workspace_;
  Shared<kSlabs>& shared_;
  int batch_, head_, first_slab_, warpgroup_;
};

template <class T, int kSlabs>
__global__ void __launch_bounds__((kSlabs + 1) * kWarpgroupThreads, 1)
    scan_outputs(const __grid_constant__ ForwardParams params, const __grid_constant__ Maps maps,
                 const __grid_constant__ Workspace workspace) {
  Scanner<T, kSlabs>(params, maps, workspace, blockIdx.x)
      .template run<Scan::kOutputs>(params.initial_state, params.final_state);
}

template <class T, int kSlabs>
__global__ void __launch_bounds__((kSlabs + 1) * kWarpgroupThreads, 1)
    scan_states(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps,
                const __grid_constant__ Workspace workspace) {
  const uint32_t blocks_per_scan = gridDim.x / 2;
  Scanner<T, kSlabs> scanner(params, maps, workspace, blockIdx.x % blocks_per_scan);
  if (blockIdx.x < blocks_per_scan) {
    scanner.template run<Scan::kStateGradients>(params.grad_final_state, params.grad_initial_state);
  } else {
    scanner.template run<Scan::kStates>(params.initial_state, nullptr);
  }
}

// Calls `launcher.operator()<T, kSlabs>(grid)`. Both shapes give the same bits.
template <class Launcher>
cudaError_t with_scan_shape(const Params& params, int scans, const Launcher& launcher) {
  const int64_t slabs = int64_t{scans} * params.batch * params.value_heads * kValueSlabs;
  return with_16_bit_type(params.dtype, [&]<class T>() {
    const auto with_slabs = [&]<int kSlabs>() {
      return launcher.template operator()<T, kSlabs>(
          Grid{slabs / kSlabs, (kSlabs + 1) * kWarpgroupThreads, sizeof(Shared<kSlabs>)});
    };
    return slabs <= params.gpu.multiprocessors ? with_slabs.template operator()<1>()
                                               : with_slabs.template operator()<2>();
  });
}

}  // namespace

cudaError_t launch_output_scan(const ForwardParams& params, const Maps& maps, const Workspace& workspace,
                               cudaStream_t stream) {
  return with_scan_shape(params, 1, [&]<class T, int kSlabs>(const Grid& grid) {
    return launch(scan_outputs<T, kSlabs>, grid, stream, params, maps, workspace);
  });
}

cudaError_t launch_state_scans(const BackwardParams& params, const Maps& maps, const Workspace& workspace,
                               cudaStream_t stream) {
  return with_scan_shape(params, 2, [&]<class T, int kSlabs>(const Grid& grid) {
    return launch(scan_states<T, kSlabs>, grid, stream, params, maps, workspace);
  });
}

}  // namespace torchweld::gated_delta_rule
