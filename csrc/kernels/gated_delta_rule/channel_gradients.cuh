// The gradients of q, k, v, g and beta for a gate for each key channel. docs/kernels.md derives the formulas.
//
// Tiling:  gradient_pipeline.cuh hands a block one chunk of one head. Everything is transposed: a warp has 16 channels
//          as its rows and all 64 tokens as its columns. Given E and N, channels are independent, so warps exchange
//          nothing else, and a sum or product along the tokens stays within a quad.
// Roles:   both consumer warpgroups multiply the states by the value blocks, and one forms E and the other N. Each warp
//          then sweeps the groups of 8 tokens, first from the end and then from the start. Those products take TF32
//          operands, whose range lets no decay underflow. Before and after the sweeps, half a warp takes a row
//          at a time, to activate the gates and to write the results.
// Memory:  E and N take 18 KB in float32, and the decays 33 KB. The gradients of q, k and the gates replace q, k and
//          the decays on their way out.
#pragma once

#include "kernels/gated_delta_rule/gate.cuh"
#include "kernels/gated_delta_rule/gradient_pipeline.cuh"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int kGroupTokens = 8, kGroups = kChunk / kGroupTokens;

// What an mma reads of a float.
__device__ __forceinline__ float truncate_to_tf32(float value) {
  return __uint_as_float(__float_as_uint(value) & ~0x1fffu);
}

// A thread's share of 16 channels by one group of tokens.
using GroupTile = Accumulator<kGroupTokens>;

// The mma's K index lists the even tokens and then the odd ones, which makes an accumulator its own A operand.
__device__ __forceinline__ void mma_tf32(float* d, const GroupTile& a, const float2& b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a(0, 0))), "r"(__float_as_uint(a(1, 0))), "r"(__float_as_uint(a(0, 1))),
        "r"(__float_as_uint(a(1, 1))), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

// The 8 x 8 blocks of E or N on and below the diagonal. A block's rows are permuted, so that neither way of reading it
// has bank conflicts.
struct alignas(16) LowerBlocks {
  float numbers[kGroups * (kGroups + 1) / 2][kGroupTokens * kGroupTokens];

  __device__ __forceinline__ float& at(int later, int earlier, uint32_t row, uint32_t column) {
    const uint32_t place = (row / 2 + row % 2 * 2) % 4 + row % 2 * 4;
    return numbers[later * (later + 1) / 2 + earlier][place * kGroupTokens + column];
  }

  // The B operand that carries the earlier group's tokens to the later one's. It is also an accumulator's layout.
  __device__ __forceinline__ float2& to_later(int later, int earlier) {
    return reinterpret_cast<float2&>(at(later, earlier, row_in_warp(0), first_column()));
  }

  __device__ __forceinline__ float2 to_earlier(int later, int earlier) {
    return {at(later, earlier, first_column(), row_in_warp(0)), at(later, earlier, first_column() + 1, row_in_warp(0))};
  }
};

struct ChannelExchange {
  LowerBlocks pair_gradients[kSides];                   // E and N
  alignas(16) float gates[kChunk][kChannelKeyDim + 4];  // the padding spreads a quad's tokens over the banks
};

using ChannelStorage = GradientStorage<kChannelKeyDim, Gating::kChannel, ChannelExchange>;

// Products of the decays within a group. A thread has two adjacent tokens, so blocks of 4 and 8 span 2 and 4 lanes.
struct GroupDecays {
  GroupTile to_middle[2];  // of a token's block of 4, and of 8
  GroupTile from_start, to_end;
  float whole[2];

  // cppcheck-suppress uninitMemberVar ; the loops fill every element
  __device__ __forceinline__ explicit GroupDecays(const GroupTile& own) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      whole[half] = from_start(half, 1) = own(half, 0) * own(half, 1);
      from_start(half, 0) = own(half, 0);
      to_end(half, 0) = own(half, 1);
      to_end(half, 1) = 1;
#pragma unroll
      for (int level = 0; level < 2; ++level) {
        const bool is_later = lane_index() & 1 << level;
        const float other = __shfl_xor_sync(kFullWarpMask, whole[half], 1 << level);
        whole[half] *= other;
#pragma unroll
        for (int slot = 0; slot < 2; ++slot) {
          to_middle[level](half, slot) = is_later ? from_start(half, slot) : to_end(half, slot);
          if (is_later) from_start(half, slot) *= other;
          if (!is_later) to_end(half, slot) *= other;
        }
      }
    }
  }
};

template <class T>
class ChannelWorker {
  using Tokens = Accumulator<kChunk>;

  // What reaches each token: its query and its key from earlier tokens and the entering state, and its key from later
  // ones and the leaving state. Each lacks the decay within the token's own group.
  struct Sums {
    Tokens of_queries{}, of_reading_keys{}, of_writing_keys{};
    float first_gate[2] = {};  // this thread's part of the gradient of the chunk's first gate
  };

  struct Gradients {
    GroupTile q, k;
    GroupTile gate_steps;  // what a token adds to the gradients of all later gates
  };

 public:
  __device__ __forceinline__ ChannelWorker(const BackwardParams& params, Side side,
                                           const GradientLoader<ChannelStorage>& loader)
      : params_(params), side_(side), loader_(loader), smem_(loader.smem) {}

  __device__ __forceinline__ void run() {
    loader_.consume_items([&](const Item& item, uint32_t iteration) {
      if constexpr (!kHopper) loader_.load_factors(item, item.key_head, iteration);
      factors_ = &smem_.factors[smem_.factor_pipeline.wait(iteration)];
      run(item, iteration);
      fence_proxy_async();
      smem_.factor_pipeline.release(iteration);
      smem_.own_pipeline.release(iteration);
    });
  }

 private:
  __device__ __forceinline__ static int first_channel() { return threadIdx.x / kWarpSize * 16; }
  __device__ __forceinline__ LowerBlocks& pairs(int side) const { return smem_.buffers.exchanged.pair_gradients[side]; }

  __device__ __forceinline__ KeyTile<kChannelKeyDim>& own(int side) const { return smem_.own[0][side]; }

  // This thread's place in the passes over rows.
  static constexpr int kRowThreads = kChannelKeyDim / 8, kRowsAtOnce = kSides * kWarpgroupThreads / kRowThreads;
  __device__ __forceinline__ static int first_row() { return threadIdx.x / kRowThreads; }
  __device__ __forceinline__ static int row_channel() { return threadIdx.x % kRowThreads * 8; }

  __device__ __forceinline__ RawEight& gates_in_row(int row) const {
    return reinterpret_cast<RawEight&>(smem_.buffers.exchanged.gates[row][row_channel()]);
  }

  // And its place in the sweeps.
  __device__ __forceinline__ float& gate_in_group(int group, int half, int slot) const {
    return smem_.buffers.exchanged.gates[kGroupTokens * group + column_of(slot)][first_channel() + row_in_warp(half)];
  }

  __device__ __forceinline__ GroupTile decays_in_group(int group) const {
    return GroupTile::of([&](int half, int slot) { return gate_in_group(group, half, slot); });
  }

  // What the passes over rows need to know of an item.
  struct Rows {
    int count;           // 0 for a thread whose channels do not exist
    int64_t first_gate;  // the index of this thread's first gate in row 0
    GateActivation activation;
    RawEight bias;
  };

  __device__ __forceinline__ int64_t gate_index(const Rows& rows, int row) const {
    return rows.first_gate + int64_t{params_.sizes.value_heads} * params_.sizes.key_dim * row;
  }

  __device__ __forceinline__ void run(const Item& item, uint32_t iteration) {
    const int head = item.key_head, count = row_channel() < params_.sizes.key_dim ? item.span.length : 0;
    const int64_t key_dim = params_.sizes.key_dim;
    Rows rows{count, params_.gate_index(item.span, 0, head) * key_dim + row_channel(), GateActivation(params_, head)};
    if constexpr (kHopper) start_loading_gates(rows);
    Sums sums;
    Tokens upstream_deltas{};
    multiply_states(item, sums, upstream_deltas);
    rows.bias = RawEight::load(params_.gate_bias, head * key_dim + row_channel(), count > 0 && params_.gate_bias.data);
    share_pairs(item, upstream_deltas);
    if constexpr (!kHopper) start_loading_gates(rows);
    activate_gates(rows);
    smem_.own_pipeline.wait(iteration);
    sync_sides();  // E, N and the decays are complete

    const int groups = uniform(ceil_div(item.span.length, kGroupTokens));
    sweep_from_end(groups, sums);
    sweep_from_start(groups, sums);
    write_rows(item, rows);
    __syncwarp();  // Without this, ptxas assumes that the lanes may have diverged, and compiles a slower loop.
  }

  __device__ __forceinline__ void start_loading_gates(const Rows& rows) const {
#pragma unroll 1
    for (int row = first_row(); row < rows.count; row += kRowsAtOnce) {
      const uint4* gates = RawEight::address(params_.g, gate_index(rows, row));
      cp_async(smem_address(&gates_in_row(row)), gates);
      if (params_.g.dtype == Dtype::kFloat32) cp_async(smem_address(&gates_in_row(row)) + 16, gates + 1);
    }
    cp_async_commit();
  }

  // Turns the gates that this thread loaded into decays. Those that do not exist keep everything.
  __device__ __forceinline__ void activate_gates(const Rows& rows) const {
    const Floats<8> bias = rows.bias.unpack(params_.gate_bias.dtype);
    cp_async_wait<0>();
    rows.activation.dispatch([&](const auto& activate) {
#pragma unroll 1
      for (int row = first_row(); row < kChunk; row += kRowsAtOnce) {
        Floats<8> values = RawEight{gates_in_row(row)}.unpack(params_.g.dtype);
#pragma unroll
        for (int index = 0; index < 8; ++index)
          values[index] = row < rows.count ? Decay(activate(values[index] + bias[index])).factor : 1.f;
        RawEight decays;
        memcpy(&decays, &values, sizeof(decays));
        gates_in_row(row) = decays;
      }
    });
  }

  // Starts the sums from S dO^T, -S dV^T, D (b U)^T and rowsum(S * D), and multiplies this side's dO or Z by U^T.
  __device__ __forceinline__ void multiply_states(const Item& item, Sums& sums, Tokens& upstream_deltas) {
    const int head = item.key_head;
    const bool writes_grad_v = side_ == kQuerySide && !has_grad_v<T>(factors_->beta);
    float state_products[2][4] = {};
#pragma unroll 1
    for (int value_block = 0; value_block < params_.sizes.value_blocks(); ++value_block, ++value_iteration_) {
      if constexpr (!kHopper) {
        loader_.load_values(item, head, value_block, value_iteration_);
        loader_.load_part(item, head, value_block, 0, value_iteration_);
      }
      const auto& tokens = smem_.buffers.streamed.value_blocks[smem_.value_pipeline.wait(value_iteration_)];
      const auto& states = smem_.buffers.streamed.parts[smem_.part_pipeline.wait(value_iteration_)];
      if (writes_grad_v)
        write_grad_v<T, 2>(params_, item.span, head, value_block, tokens.upstream[kKeySide], factors_->beta);
      const auto state = load_fragment<T, true>(states.state, first_channel());
      const auto gradient = load_fragment<T, true>(states.grad_next_state, first_channel());
#pragma unroll
      for (int first = 0; first < kBlockV / 4; first += 4) {
        const uint32_t* left = state.pairs + first;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma<T>(state_products[half], {left[0], left[1], left[2], left[3]}, gradient.pairs[first + half],
                 gradient.pairs[first + 2 + half]);
        }
      }
      wgmma_accumulate<T>(upstream_deltas, rows(tokens.upstream[side_]), rows(tokens.deltas));
      wgmma_accumulate<T>(sums.of_queries, state, rows(tokens.upstream[kQuerySide]));
      wgmma_accumulate<T>(sums.of_reading_keys, state, rows(tokens.upstream[kKeySide]));
      wgmma_accumulate<T>(sums.of_writing_keys, gradient, rows(tokens.deltas));
      wgmma_wait(upstream_deltas, sums.of_queries, sums.of_reading_keys, sums.of_writing_keys);
      smem_.part_pipeline.release(value_iteration_);
      smem_.value_pipeline.release(value_iteration_);
    }

    const PerColumnInMemory<kChunk> beta(factors_->beta);
    sums.of_reading_keys.for_each([&](float& value, int, int slot) { value *= -missing<T>(beta[slot]); });
    sums.of_writing_keys.for_each([&](float& value, int, int slot) { value *= beta[slot]; });
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sums.first_gate[half] = on_diagonal(state_products[half][2 * half], state_products[half][2 * half + 1]);
  }

  // Leaves this side's E or N in shared memory, and writes the gradient of beta.
  __device__ __forceinline__ void share_pairs(const Item& item, const Tokens& upstream_deltas) const {
    const PerColumnInMemory<kChunk> beta(factors_->beta);
    if constexpr (!kHopper) sync_sides();  // whatever the exchange overwrites has been read
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half), later = row / kGroupTokens;
      const float own_beta = factors_->beta[row], factor = side_ == kQuerySide ? 1.f : -missing<T>(own_beta);
      float diagonal = 0;
#pragma unroll
      for (int earlier = 0; earlier < kGroups; ++earlier) {
        const auto product = [&](int slot) { return upstream_deltas(half, 2 * earlier + slot); };
        // The factor turns truncation into rounding, on average.
        const auto weighted = [&](int slot) {
          return truncate_to_tf32(product(slot) * beta[2 * earlier + slot] * (factor * kTruncationBias));
        };
        if (earlier <= later) pairs(side_).to_later(later, earlier) = {weighted(0), weighted(1)};
        if (earlier % 2 == half && earlier == later) diagonal = on_diagonal(product(0), product(1));
      }
      if (side_ == kKeySide && holds_diagonal() && row < item.span.length)
        store(params_.grad_beta, params_.gate_index(item.span, row, item.key_head),
              grad_beta_from<T>(diagonal, own_beta));
    }
  }

  // Two groups of q or k, as they came.
  __device__ __forceinline__ Fragment<T, 16> load_groups(int side, int step) const {
    Fragment<T, 16> given;
    ldmatrix<true>(given.pairs, matrix_row_address<true>(own(side), first_channel(), step));
    return given;
  }

  // The first or second of those, with its scale and its norm.
  __device__ __forceinline__ static GroupTile normalized(const Fragment<T, 16>& given, const float (&factors)[kChunk],
                                                         int step, int which) {
    const PerColumn<16> factor(reinterpret_cast<const float(*)[16]>(factors)[step]);
    return GroupTile::of([&](int half, int slot) { return given(half, 2 * which + slot) * factor[2 * which + slot]; });
  }

  // A gate's gradient is a sum of terms that cancel, so each must hold the very number that the mma reads.
  __device__ __forceinline__ static GroupTile operand(const GroupTile& values, const GroupTile& decays) {
    return GroupTile::of([&](int half, int slot) { return truncate_to_tf32(values(half, slot) * decays(half, slot)); });
  }

  __device__ __forceinline__ static float* decayed_group(Tokens& sums, int group, const float (&decay)[2]) {
    float* values = sums.values + 4 * group;
#pragma unroll
    for (int index = 0; index < 4; ++index) values[index] *= decay[index / 2];
    return values;
  }

  // Passes each group's queries and keys to all earlier groups, whose sums decay over it first (Horner's rule).
  __device__ __forceinline__ void sweep_from_end(int groups, Sums& sums) const {
#pragma unroll
    for (int step = kGroups / 2 - 1; step >= 0; --step) {
      const auto given_q = load_groups(kQuerySide, step), given_k = load_groups(kKeySide, step);
#pragma unroll
      for (int group = 2 * step + 1; group >= 2 * step; --group) {
        if (group >= groups) continue;  // also keeps ptxas from interleaving all groups, which spills
        const GroupDecays decays(decays_in_group(group));
        const GroupTile q = operand(normalized(given_q, factors_->query_factor, step, group % 2), decays.from_start);
        const GroupTile k = operand(normalized(given_k, factors_->key_factor, step, group % 2), decays.from_start);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& sum = sums.first_gate[half];
          sum *= decays.whole[half];
#pragma unroll
          for (int slot = 0; slot < 2; ++slot) {
            sum = fmaf(q(half, slot), sums.of_queries(half, 2 * group + slot), sum);
            sum = fmaf(k(half, slot), sums.of_reading_keys(half, 2 * group + slot), sum);
          }
        }
#pragma unroll
        for (int earlier = 0; earlier < kGroups; ++earlier) {
          if (earlier >= group) continue;
          float* sum = decayed_group(sums.of_writing_keys, earlier, decays.whole);
          mma_tf32(sum, q, pairs(kQuerySide).to_earlier(group, earlier));
          mma_tf32(sum, k, pairs(kKeySide).to_earlier(group, earlier));
        }
      }
    }
  }

  // Finishes two groups a step, and passes their keys to all later groups. The sums then move up, so that the groups in
  // turn are always the first two.
  __device__ __forceinline__ void sweep_from_start(int groups, Sums& sums) const {
    float grad_gate[] = {warp_reduce(sums.first_gate[0], kQuad), warp_reduce(sums.first_gate[1], kQuad)};
#pragma unroll 1
    for (int step = 0; 2 * step < groups; ++step) {
      const auto given_q = load_groups(kQuerySide, step), given_k = load_groups(kKeySide, step);
      const GroupTile own_decays[] = {decays_in_group(2 * step), decays_in_group(2 * step + 1)};
      Fragment<T, 16> grad_q, grad_k;
      GroupTile keys_to_end[2], grad_gates[2];
      float whole[2][2];
      const auto pass_on = [&](int from, int to) {
        mma_tf32(decayed_group(sums.of_queries, to, whole[from]), keys_to_end[from],
                 pairs(kQuerySide).to_later(2 * step + to, 2 * step + from));
        mma_tf32(decayed_group(sums.of_reading_keys, to, whole[from]), keys_to_end[from],
                 pairs(kKeySide).to_later(2 * step + to, 2 * step + from));
      };
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const GroupTile& own = own_decays[which];
        const GroupDecays decays(own);
        const GroupTile q = normalized(given_q, factors_->query_factor, step, which);
        const GroupTile k = normalized(given_k, factors_->key_factor, step, which);
        keys_to_end[which] = operand(k, decays.to_end);
        whole[which][0] = decays.whole[0], whole[which][1] = decays.whole[1];
        if (which == 0) pass_on(0, 1);

        Gradients found = from_other_groups(sums, which, q, k, keys_to_end[which], decays);
        add_levels(found, 2 * step + which, q, k, decays);
        const float2 within_pair = add_neighbours(found, 2 * step + which, q, k, own);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float first = advance(grad_gate[half], found.gate_steps(half, 0) + found.gate_steps(half, 1));
          const float second = first + found.gate_steps(half, 0) + (half == 0 ? within_pair.x : within_pair.y);
          grad_gates[which](half, 0) = own(half, 0) == 0 ? 0.f : first;
          grad_gates[which](half, 1) = own(half, 1) == 0 ? 0.f : second;
          grad_q.pairs[2 * which + half] =
              pack_pair<T>(found.q(half, 0) * params_.scale, found.q(half, 1) * params_.scale);
          grad_k.pairs[2 * which + half] = pack_pair<T>(found.k(half, 0), found.k(half, 1));
        }
      }
      __syncwarp();
      store_fragment<true>(grad_q, own(kQuerySide), first_channel(), step);
      store_fragment<true>(grad_k, own(kKeySide), first_channel(), step);
#pragma unroll
      for (int which = 0; which < 2; ++which)
        grad_gates[which].for_each(
            [&](float value, int half, int slot) { gate_in_group(2 * step + which, half, slot) = value; });

#pragma unroll
      for (int later = 2; later < kGroups; later += 2) {
        if (2 * step + later >= groups) break;
#pragma unroll
        for (int index = 0; index < 4; ++index) pass_on(index / 2, later + index % 2);
#pragma unroll
        for (int index = 4 * later; index < 4 * later + 8; ++index) {
          sums.of_queries.values[index - 8] = sums.of_queries.values[index];
          sums.of_reading_keys.values[index - 8] = sums.of_reading_keys.values[index];
          sums.of_writing_keys.values[index - 8] = sums.of_writing_keys.values[index];
        }
      }
    }
  }

  // Gives `running` plus the terms of the quad's earlier lanes, and adds those of all four to it.
  __device__ __forceinline__ static float advance(float& running, float term) {
    const float of_neighbour = shuffle_xor(term, 1), of_pair = term + of_neighbour, of_others = shuffle_xor(of_pair, 2);
    const float before = running + ((lane_index() & 1 ? of_neighbour : 0.f) + (lane_index() & 2 ? of_others : 0.f));
    running += of_pair + of_others;
    return before;
  }

  __device__ __forceinline__ static Gradients from_other_groups(const Sums& sums, int group, const GroupTile& q,
                                                                const GroupTile& k, const GroupTile& k_to_end,
                                                                const GroupDecays& decays) {
    const GroupTile q_from_start = operand(q, decays.from_start), k_from_start = operand(k, decays.from_start);
    Gradients found;
    found.q.for_each([&](float& grad_q, int half, int slot) {
      const float of_query = sums.of_queries(half, 2 * group + slot);
      const float of_reading = sums.of_reading_keys(half, 2 * group + slot);
      const float of_writing = sums.of_writing_keys(half, 2 * group + slot);
      grad_q = decays.from_start(half, slot) * of_query;
      found.k(half, slot) = decays.from_start(half, slot) * of_reading + decays.to_end(half, slot) * of_writing;
      found.gate_steps(half, slot) = k_to_end(half, slot) * of_writing - q_from_start(half, slot) * of_query -
                                     k_from_start(half, slot) * of_reading;
    });
    return found;
  }

  // The pairs within a group that straddle the middle of a block of 4 or 8 tokens. At a level, a token is either the
  // later or the earlier of all its pairs, so one accumulator serves both of a key's roles.
  __device__ __forceinline__ void add_levels(Gradients& found, int group, const GroupTile& q, const GroupTile& k,
                                             const GroupDecays& decays) const {
    const float2 e_later = pairs(kQuerySide).to_later(group, group),
                 e_earlier = pairs(kQuerySide).to_earlier(group, group);
    const float2 n_later = pairs(kKeySide).to_later(group, group), n_earlier = pairs(kKeySide).to_earlier(group, group);
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      const bool is_in_level = (row_in_warp(0) ^ first_column()) >> (level + 1) == 1;
      const bool is_later = lane_index() & 1 << level;  // this thread's tokens, which are the sources in its B operands
      const auto kept = [&](bool condition, float2 pair) {
        return is_in_level && condition ? float2{pair.x, pair.y} : float2{};
      };
      const GroupTile& factors = decays.to_middle[level];
      const GroupTile queries = operand(q, factors), keys = operand(k, factors);
      GroupTile of_queries{}, of_keys{};
      mma_tf32(of_queries.values, keys, kept(!is_later, e_later));
      mma_tf32(of_keys.values, keys,
               kept(true, {is_later ? n_earlier.x : n_later.x, is_later ? n_earlier.y : n_later.y}));
      mma_tf32(of_keys.values, queries, kept(is_later, e_earlier));
      found.gate_steps.for_each([&](float& step, int half, int slot) {
        found.q(half, slot) += factors(half, slot) * of_queries(half, slot);
        found.k(half, slot) += factors(half, slot) * of_keys(half, slot);
        step -= queries(half, slot) * of_queries(half, slot);
        step += (is_later ? -keys(half, slot) : keys(half, slot)) * of_keys(half, slot);
      });
    }
  }

  // The pairs of this thread's two tokens with themselves and each other. For each row, gives what the latter adds to
  // the gradient of the second token's gate.
  __device__ __forceinline__ float2 add_neighbours(Gradients& found, int group, const GroupTile& q, const GroupTile& k,
                                                   const GroupTile& decays) const {
    const int first = first_column();
    const float2 e_row = reinterpret_cast<const float2&>(pairs(kQuerySide).at(group, group, first + 1, first));
    const float diagonal[] = {pairs(kQuerySide).at(group, group, first, first), e_row.y};
    const float e = e_row.x, n = pairs(kKeySide).at(group, group, first + 1, first);
    float terms[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier_key = decays(half, 1) * k(half, 0), from_later = e * q(half, 1) + n * k(half, 1);
      found.q(half, 1) += e * earlier_key;
      found.k(half, 1) += n * earlier_key;
      found.k(half, 0) += decays(half, 1) * from_later;
      terms[half] = earlier_key * from_later;
#pragma unroll
      for (int slot = 0; slot < 2; ++slot) {
        found.q(half, slot) += diagonal[slot] * k(half, slot);
        found.k(half, slot) += diagonal[slot] * q(half, slot);
      }
    }
    return {terms[0], terms[1]};
  }

  // For a row of half a warp.
  __device__ __forceinline__ static Vector<T> through_norm(const Vector<T>& gradient, const Vector<T>& given) {
    const Floats<8> row = given.unpack();
    Floats<8> values = gradient.unpack();
    float squares = 0, radial = 0;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      squares = fmaf(row[index], row[index], squares);
      radial = fmaf(row[index], values[index], radial);
    }
    const float inverse = rsqrtf(warp_reduce(squares, kRowThreads) + kNormEpsilon);
    radial = warp_reduce(radial, kRowThreads) * inverse * inverse;
#pragma unroll
    for (int index = 0; index < 8; ++index) values[index] = inverse * fmaf(-radial, row[index], values[index]);
    return Vector<T>::pack(values);
  }

  // Takes the gradients through the L2 norms and the activation, whose inputs are read again one row ahead.
  __device__ __forceinline__ void write_rows(const Item& item, const Rows& rows) const {
    struct Inputs {
      Vector<T> q, k;
      RawEight gates;
    };
    const TokenSpan span = item.span;
    const int head = item.key_head;
    const auto vector_in = [&](const HeadTensor& tensor, int row) {
      return vector_at(tensor, span.batch, span.first, head, row_channel()) + row * (tensor.token_stride >> 3);
    };
    const auto fetch = [&](int row) {
      const bool needs_keys = params_.normalize && row < rows.count;
      return Inputs{{needs_keys ? __ldg(vector_in(params_.q, row)) : uint4{}},
                    {needs_keys ? __ldg(vector_in(params_.k, row)) : uint4{}},
                    RawEight::load(params_.g, gate_index(rows, row), params_.a_log.data && row < rows.count)};
    };
    const Floats<8> bias = rows.bias.unpack(params_.gate_bias.dtype);
    Inputs next = fetch(first_row());
    sync_sides();
    // The counter is the same in all lanes, so that the shuffles need no path for a divergent warp.
#pragma unroll 1
    for (int first = 0; first < kChunk; first += kRowsAtOnce) {
      const int row = first + first_row();
      const Inputs given = next;
      next = fetch(row + kRowsAtOnce);
      Vector<T> grad_q{own(kQuerySide).vector(row, row_channel())}, grad_k{own(kKeySide).vector(row, row_channel())};
      Floats<8> grad_gates = RawEight{gates_in_row(row)}.unpack(Dtype::kFloat32);
      if (params_.normalize) {
        grad_q = through_norm(grad_q, given.q);
        grad_k = through_norm(grad_k, given.k);
      }
      if (params_.a_log.data) {
        const Floats<8> raw = given.gates.unpack(params_.g.dtype);
        rows.activation.dispatch([&](const auto& activate) {
#pragma unroll
          for (int index = 0; index < 8; ++index) grad_gates[index] *= activate(raw[index] + bias[index]).slope;
        });
      }
      if (row < rows.count) {
        __stwb(vector_in(params_.grad_q, row), grad_q.bits);
        __stwb(vector_in(params_.grad_k, row), grad_k.bits);
        store_eight(params_.grad_g, gate_index(rows, row), grad_gates);
      }
    }
  }

  // Truncation to TF32 shrinks a number by this ratio on average.
  static constexpr float kTruncationBias = 1 + 0.72f * 0x1p-11f;

  const BackwardParams& params_;
  const Side side_;
  const GradientLoader<ChannelStorage>& loader_;
  ChannelStorage& smem_;
  const ChannelFactors* factors_ = nullptr;
  uint32_t value_iteration_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kGradientThreads, 1)
    channel_gradients(const __grid_constant__ BackwardParams params, const __grid_constant__ Maps maps) {
  run_gradient_block<ChannelStorage>(
      params, maps, [&](Side side, const auto& loader) { ChannelWorker<T>(params, side, loader).run(); });
}

// q and k must have a head for each value head.
template <class T>
cudaError_t launch_channel_gradients(const BackwardParams& params, const Maps& maps, cudaStream_t stream) {
  return launch(channel_gradients<T>, gradient_grid<ChannelStorage>(params), stream, params, maps);
}

}  // namespace
}  // namespace torchweld::gated_delta_rule
