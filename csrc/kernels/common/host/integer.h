#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define TORCHWELD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TORCHWELD_HOST_DEVICE inline
#endif

namespace torchweld {

template <class A, class B>
TORCHWELD_HOST_DEVICE constexpr auto ceil_div(A count, B step) {
  return (count + step - 1) / step;
}

template <class A, class B>
TORCHWELD_HOST_DEVICE constexpr auto round_up(A count, B step) {
  return ceil_div(count, step) * step;
}

// Divides numbers below 2^31 by a multiplication, like CUTLASS's FastDivmod. The default one gives 0.
struct FastDivisor {
  uint32_t reciprocal, shift;

  static constexpr FastDivisor of(uint32_t divisor) {
    const uint32_t shift = 31 + std::bit_width(divisor - 1);
    return {static_cast<uint32_t>((uint64_t{1} << shift) / divisor + 1), shift};
  }

  TORCHWELD_HOST_DEVICE uint32_t quotient(uint32_t number) const { return uint64_t{number} * reciprocal >> shift; }
};

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  TORCHWELD_HOST_DEVICE constexpr int size() const { return end > begin ? end - begin : 0; }
  TORCHWELD_HOST_DEVICE constexpr bool contains(int index) const { return index >= begin && index < end; }
  TORCHWELD_HOST_DEVICE constexpr bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

// The first index of the range for which `holds` is true, or its end. Once true, it must stay so.
template <class Predicate>
TORCHWELD_HOST_DEVICE int first_where(Range range, const Predicate& holds) {
  while (range.begin < range.end) {
    const int middle = range.begin + (range.end - range.begin) / 2;
    range = holds(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

}  // namespace torchweld
