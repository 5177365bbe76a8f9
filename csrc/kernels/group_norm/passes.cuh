// The arithmetic of both directions. Each takes two sums for each channel, joins them over a group, and then maps the
// elements; kernels.cuh supplies the loops.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/group_norm/params.h"

namespace torchweld::group_norm {

template <class Number>
struct alignas(2 * sizeof(Number)) Pair {
  Number first, second;

  __device__ __forceinline__ Pair operator+(const Pair& other) const { return {first + other.first, second + other.second}; }
};

// A channel's constants. With d = x - center, the norm before its activation is z = d * scale + shift, and the input's
// gradient is dz * scale + d * slope + offset. Folding the center into the shift would lose inputs far from zero.
struct Terms {
  float center, scale, shift, slope, offset;
};

struct GroupStatistics {
  float mean, mean_rest, inverse_deviation;
};

__device__ __forceinline__ GroupStatistics& statistics_of(const Params& params, int64_t sample, int group) {
  return reinterpret_cast<GroupStatistics*>(params.statistics)[sample * params.sizes.groups + group];
}

__device__ __forceinline__ Terms norm_terms(const Params& params, const GroupStatistics& group, int channel) {
  const float scale = group.inverse_deviation * load_or(params.weight, channel, 1);
  return {group.mean, scale, load_or(params.bias, channel, 0) - group.mean_rest * scale};
}

__device__ __forceinline__ int64_t offset_of(const Sizes& sizes, int64_t sample, int channel, int pixel) {
  return sizes.channels_last ? (sample * sizes.pixels + pixel) * sizes.channels + channel
                             : (sample * sizes.channels + channel) * sizes.pixels + pixel;
}

template <class Number>
__device__ __forceinline__ Pair<Number>* scratch(const Params& params, int64_t byte_offset) {
  return reinterpret_cast<Pair<Number>*>(static_cast<char*>(params.workspace) + byte_offset);
}

// Element i of a vector belongs to channel i of a thread's column, or to its only one.
template <class Item, int kChannels>
__device__ __forceinline__ Item& for_element(Item (&per_channel)[kChannels], int element) {
  return per_channel[element % kChannels];
}

template <int kSize, int kChannels>
__device__ __forceinline__ Floats<kSize> centered(Floats<kSize> x, const Terms (&terms)[kChannels]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) x[i] -= for_element(terms, i).center;
  return x;
}

template <int kSize, int kChannels>
__device__ __forceinline__ Floats<kSize> affine(Floats<kSize> d, const Terms (&terms)[kChannels]) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) d[i] = fmaf(d[i], for_element(terms, i).scale, for_element(terms, i).shift);
  return d;
}

// Sums x and its square. Threads add float differences from a typical element of the channel, and those sums are moved
// to the group's origin in double, so neither a shift nor an outlier cancels the variance.
template <class Element>
struct ForwardPass {
  using T = Element;
  using Group = GroupStatistics;
  static constexpr int kInputs = 1;

  __device__ static float element(const Params& params, int64_t sample, int channel, int pixel) {
    return static_cast<float>(static_cast<const T*>(params.input)[offset_of(params.sizes, sample, channel, pixel)]);
  }

  __device__ static float origin(const Params& params, int64_t sample, int group) {
    return element(params, sample, group * params.sizes.group_channels(), 0);
  }

  __device__ static Terms summing_terms(const Params& params, const Tile& tile, int channel) {
    const auto probe = [&](int sevenths) {
      return element(params, tile.sample, channel, tile.pixels.begin + tile.pixels.size() / 7 * sevenths);
    };
    const float a = probe(1), b = probe(3), c = probe(5);
    const float median = fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
    return {.center = median, .offset = origin(params, tile.sample, channel / params.sizes.group_channels())};
  }

  template <int kSize, int kChannels>
  __device__ __forceinline__ static void add(Activation, const Floats<kSize> (&inputs)[kInputs], const Terms (&terms)[kChannels],
                                             Pair<float> (&sums)[kChannels]) {
    const Floats<kSize> d = centered(inputs[0], terms);
#pragma unroll
    for (int i = 0; i < kSize; ++i) for_element(sums, i) = for_element(sums, i) + Pair<float>{d[i], d[i] * d[i]};
  }

  __device__ static Pair<double> widen(const Pair<float>& sums, const Terms& terms, int count) {
    const double move = static_cast<double>(terms.center) - terms.offset;
    return {sums.first + count * move, sums.second + move * (2.0 * sums.first + count * move)};
  }

  __device__ static Pair<double> share_of_group(const Params&, int64_t, int, const Pair<double>& sums, bool) { return sums; }

  __device__ static Group finish_group(const Params& params, int64_t sample, int group, const Pair<double>& means) {
    const double mean = origin(params, sample, group) + means.first;
    const double variance = means.second - means.first * means.first;
    const float rounded = static_cast<float>(mean);
    return {rounded, static_cast<float>(mean - rounded), rsqrtf(static_cast<float>(variance < 0 ? 0 : variance) + params.eps)};
  }

  __device__ static Group& stored_group(const Params& params, int64_t sample, int group) {
    return statistics_of(params, sample, group);
  }

  __device__ static Terms mapping_terms(const Params& params, int64_t, int channel, const Group& group) {
    return norm_terms(params, group, channel);
  }

  template <int kSize, int kChannels>
  __device__ __forceinline__ static Floats<kSize> map(Activation activation, const Floats<kSize> (&inputs)[kInputs],
                                                      const Terms (&terms)[kChannels]) {
    return activate(activation, affine(centered(inputs[0], terms), terms));
  }
};

// Sums dz and dz * (x - mean) / deviation, recomputing the activation. They give all three gradients.
template <class Element>
struct BackwardPass {
  using T = Element;
  using Group = Pair<float>;  // the means of both sums, weighted
  static constexpr int kInputs = 2;

  __device__ static const GroupStatistics& statistics_at(const Params& params, int64_t sample, int channel) {
    return statistics_of(params, sample, channel / params.sizes.group_channels());
  }

  __device__ static Terms summing_terms(const Params& params, const Tile& tile, int channel) {
    const GroupStatistics group = statistics_at(params, tile.sample, channel);
    Terms terms = norm_terms(params, group, channel);
    terms.slope = group.inverse_deviation;
    terms.offset = group.mean_rest;
    return terms;
  }

  template <int kSize, int kChannels>
  __device__ __forceinline__ static void add(Activation activation, const Floats<kSize> (&inputs)[kInputs],
                                             const Terms (&terms)[kChannels], Pair<float> (&sums)[kChannels]) {
    const Floats<kSize> d = centered(inputs[0], terms);
    const Floats<kSize> dz = through_activation(activation, inputs[1], affine(d, terms));
#pragma unroll
    for (int i = 0; i < kSize; ++i) for_element(sums, i) = for_element(sums, i) + Pair<float>{dz[i], dz[i] * d[i]};
  }

  __device__ static Pair<double> widen(const Pair<float>& sums, const Terms& terms, int) {
    return {sums.first, (sums.second - sums.first * terms.offset) * terms.slope};
  }

  __device__ static Pair<double> share_of_group(const Params& params, int64_t sample, int channel, const Pair<double>& sums,
                                                bool keep) {
    if (keep) {
      Pair<float>* kept = scratch<float>(params, Workspace(params.sizes, params.plan, true).channel_sums);
      kept[sample * params.sizes.channels + channel] = {static_cast<float>(sums.first), static_cast<float>(sums.second)};
    }
    const double weight = load_or(params.weight, channel, 1);
    return {weight * sums.first, weight * sums.second};
  }

  __device__ static Group finish_group(const Params&, int64_t, int, const Pair<double>& means) {
    return {static_cast<float>(means.first), static_cast<float>(means.second)};
  }

  __device__ static Group& stored_group(const Params& params, int64_t sample, int group) {
    return scratch<float>(params, Workspace(params.sizes, params.plan, true).group_means)[sample * params.sizes.groups + group];
  }

  __device__ static Terms mapping_terms(const Params& params, int64_t sample, int channel, const Group& means) {
    const GroupStatistics group = statistics_at(params, sample, channel);
    Terms terms = norm_terms(params, group, channel);
    terms.slope = -group.inverse_deviation * (group.inverse_deviation * means.second);
    terms.offset = -group.inverse_deviation * means.first - group.mean_rest * terms.slope;
    return terms;
  }

  template <int kSize, int kChannels>
  __device__ __forceinline__ static Floats<kSize> map(Activation activation, const Floats<kSize> (&inputs)[kInputs],
                                                      const Terms (&terms)[kChannels]) {
    const Floats<kSize> d = centered(inputs[0], terms);
    Floats<kSize> gradient = through_activation(activation, inputs[1], affine(d, terms));
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const Terms& channel = for_element(terms, i);
      gradient[i] = fmaf(gradient[i], channel.scale, fmaf(d[i], channel.slope, channel.offset));
    }
    return gradient;
  }
};

}  // namespace torchweld::group_norm
