// Cuts a varlen call on the device, so that no length reaches the host and a CUDA graph can replay with new ones.
//
// Roles:   block 0 takes 1024 sequences at a time, one a thread, and lists the longest first so that their scans start
//          first. The other blocks find the short sequences, a window for each warp, and zero the rows that belong to
//          no sequence.
#include <cassert>

#include "kernels/common/device/block_scan.cuh"
#include "kernels/common/host/launch.cuh"
#include "kernels/gated_delta_rule/params.h"

namespace torchweld::gated_delta_rule {
namespace {

constexpr int kThreads = 1024, kOtherBlocks = 64;

__device__ TokenSpan checked_span(const TableParams& params, int sequence) {
  const int64_t begin = load(params.cu_seqlens, sequence);
  const int64_t end = load(params.cu_seqlens, min(sequence + 1, params.sequences));
  const bool valid = (sequence == 0 ? begin == 0 : begin >= 0) && begin <= end && end <= params.chunking.tokens;
  assert(valid && "cu_seqlens must rise from 0 to at most the token count");
  return {0, static_cast<int>(begin), valid ? static_cast<int>(end - begin) : 0};
}

struct Counts {
  int chunks, segments;
};

// Appends those of the kThreads sequences from `first` for whose length `is_listed` holds.
template <class IsListed>
__device__ void list_sequences(const TableParams& params, int first, const IsListed& is_listed, Counts& counts) {
  __shared__ int lengths[kThreads], ranked[kThreads];
  const Chunking& chunking = params.chunking;
  const int thread = threadIdx.x, count = min(kThreads, params.sequences - first);
  const int length = thread < count ? checked_span(params, first + thread).length : 0;
  const bool takes_part = thread < count && is_listed(length);
  lengths[thread] = takes_part ? length : -1;
  const int listed = __syncthreads_count(takes_part);
  if (listed == 0) return;
  if (takes_part) {
    int rank = 0;
    for (int other = 0; other < count; ++other) rank += lengths[other] + (other < thread) > length;
    ranked[rank] = first + thread;
  }
  __syncthreads();

  const bool present = thread < listed;
  const int sequence = present ? ranked[thread] : 0;
  const TokenSpan span = present ? checked_span(params, sequence) : TokenSpan{};
  const int my_chunks = ceil_div(span.length, kChunk), my_segments = present ? chunking.segments_in(span.length) : 0;
  const int first_chunk = block_exclusive_sum<kThreads>(my_chunks, counts.chunks),
            first_segment = block_exclusive_sum<kThreads>(my_segments, counts.segments);
  // Bounds that fall somewhere further on can claim too many entries before their check fails.
  if (first_chunk < 0 || first_segment < 0) return;
  const Segment whole{span, first_chunk, sequence, 0, 1};
  for (int index = 0; index < min(my_chunks, chunking.chunks - first_chunk); ++index)
    chunking.chunk_table[first_chunk + index] = chunking.chunk_of(whole, index);
  for (int index = 0; index < min(my_segments, chunking.segments - first_segment); ++index)
    chunking.segment_table[first_segment + index] = chunking.segment_of(sequence, span, first_chunk, index);
}

__device__ void fill_tables(const TableParams& params) {
  const Chunking& chunking = params.chunking;
  checked_span(params, 0);
  Counts counts{};
  // Sequences that are split must come before all others, and sorting sees to that only among kThreads of them.
  const bool lists_twice =
      params.sequences > kThreads && chunking.chunks > 0 && chunking.segments_in(chunking.tokens) > 1;
#pragma unroll 1
  for (int pass = 0; pass < (lists_twice ? 2 : 1); ++pass) {
    const auto is_listed = [&](int length) {
      return length > chunking.short_tokens && (!lists_twice || (chunking.segments_in(length) == 1) == pass);
    };
    for (int first = 0; first < params.sequences; first += kThreads) list_sequences(params, first, is_listed, counts);
  }
  for (int index = max(counts.chunks, 0) + threadIdx.x; index < chunking.chunks; index += kThreads)
    chunking.chunk_table[index] = {};
  for (int index = max(counts.segments, 0) + threadIdx.x; index < chunking.segments; index += kThreads)
    chunking.segment_table[index] = {};
}

// The length of the sequence that starts with `token`, or 0 if none does.
__device__ int length_from(const TableParams& params, int token) {
  const auto is_later = [&](int bound) { return load(params.cu_seqlens, bound) > token; };
  const TokenSpan span = checked_span(params, first_where({1, params.sequences + 1}, is_later) - 1);
  return span.first == token ? span.length : 0;
}

__device__ void fill_windows(const TableParams& params) {
  static_assert(kWindow == kWarpSize);
  const Chunking& chunking = params.chunking;
  for (int window = threadIdx.x / kWarpSize * kOtherBlocks + blockIdx.x - 1; window < chunking.windows();
       window += kOtherBlocks * kThreads / kWarpSize) {
    const int length = length_from(params, window * kWindow + lane_index());
    const bool is_short = length > 0 && length <= chunking.short_tokens;
    const Window found{__ballot_sync(kFullWarpMask, is_short),
                       warp_reduce(is_short ? ((uint64_t{1} << length) - 1) << lane_index() : 0)};
    if (lane_index() == 0) chunking.window_table[window] = found;
  }
}

template <class Unit>
__device__ void zero_rows(const TableParams::Rows& rows, int64_t first, int64_t end) {
  const int64_t units = rows.row_bytes / sizeof(Unit);
  for (int64_t index = first * units + (blockIdx.x - 1) * kThreads + threadIdx.x; index < end * units;
       index += kOtherBlocks * kThreads) {
    static_cast<Unit*>(rows.data)[index] = {};
  }
}

__global__ void __launch_bounds__(kThreads) make_tables(const __grid_constant__ TableParams params) {
  if (blockIdx.x == 0) return fill_tables(params);
  if (params.chunking.window_table) fill_windows(params);
  const int64_t used = load(params.cu_seqlens, params.sequences);
  if (used < 0 || used >= params.chunking.tokens) return;
  for (const TableParams::Rows& rows : params.results) {
    if (rows.row_bytes % sizeof(uint4) == 0) {
      zero_rows<uint4>(rows, used, params.chunking.tokens);
    } else {
      zero_rows<uint16_t>(rows, used, params.chunking.tokens);
    }
  }
}

}  // namespace

cudaError_t launch_tables(const TableParams& params, cudaStream_t stream) {
  return launch(make_tables, {1 + kOtherBlocks, kThreads}, stream, params);
}

}  // namespace torchweld::gated_delta_rule
