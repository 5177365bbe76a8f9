#include "ops/common/backends.h"

#include <algorithm>
#include <stdexcept>

namespace torchweld {
namespace {

using Refusal = std::optional<std::string>;

#ifdef TORCHWELD_LOWEST_ARCH
constexpr std::optional<int> kLowestBuiltArch = TORCHWELD_LOWEST_ARCH;
#else
constexpr std::optional<int> kLowestBuiltArch;
#endif
#ifdef TORCHWELD_WITH_SM90
constexpr bool kBuiltSm90 = true;
#else
constexpr bool kBuiltSm90 = false;
#endif

// Leaves the kernels room to add two indices, or a tile to one, in 32 bits.
constexpr int64_t kLongestAxis = int64_t{1} << 29;

std::string quoted(std::string_view text) { return '"' + std::string(text) + '"'; }

std::string dotted(int capability) { return std::to_string(capability / 10) + "." + std::to_string(capability % 10); }

Refusal unless_16_bit(const Problem& problem) {
  if (size_of(problem.dtype) == 2) return std::nullopt;
  return "it takes float16 and bfloat16 only";
}

std::string head_sizes(const Problem& problem) {
  return std::to_string(problem.key_dim) + "/" + std::to_string(problem.value_dim);
}

Refusal unless_small_16_bit_heads(const Problem& problem) {
  if (auto refusal = unless_16_bit(problem)) return refusal;
  const auto fits = [](int64_t size) { return size > 0 && size <= 256 && size % 8 == 0; };
  if (fits(problem.key_dim) && fits(problem.value_dim)) return std::nullopt;
  return "it takes key/value head sizes that are multiples of 8 up to 256, not " + head_sizes(problem);
}

Refusal attention_kernels(const Problem& problem) {
  if (auto refusal = unless_small_16_bit_heads(problem)) return refusal;
  if (!problem.positive_scale) return "it needs a positive scale";
  return std::nullopt;
}

Refusal mla_decode_kernels(const Problem& problem) {
  if (auto refusal = unless_16_bit(problem)) return refusal;
  if (problem.key_dim <= 576 && problem.value_dim <= 512 && problem.key_dim % 8 == 0 && problem.value_dim % 8 == 0)
    return std::nullopt;
  return "it takes key/value head sizes that are multiples of 8 up to 576/512, not " + head_sizes(problem);
}

Refusal unless_up_to_32_bit(const Problem& problem) {
  if (problem.dtype != Dtype::kFloat64) return std::nullopt;
  return "it takes float32, float16 and bfloat16 only";
}

Refusal causal_conv1d_sm80(const Problem& problem) {
  if (problem.taps > 4) return "it takes widths up to 4, not " + std::to_string(problem.taps);
  return unless_up_to_32_bit(problem);
}

Refusal moe_kernels(const Problem& problem) {
  if (auto refusal = unless_16_bit(problem)) return refusal;
  if (problem.experts > 8192) return "it takes up to 8192 experts, not " + std::to_string(problem.experts);
  if (problem.features % 8 == 0 && problem.intermediate % 8 == 0) return std::nullopt;
  return "it takes feature and intermediate sizes that are multiples of 8, not " + std::to_string(problem.features) +
         " and " + std::to_string(problem.intermediate);
}

Refusal attention_residual_sm80(const Problem& problem) {
  if (problem.features > 8192) return "it takes widths up to 8192, not " + std::to_string(problem.features);
  if (problem.taps > 128) return "it takes up to 128 values, not " + std::to_string(problem.taps);
  return unless_up_to_32_bit(problem);
}

Refusal refuse_target(Backend backend, const Target& target) {
  if (!target.capability) return "the tensors are not on an NVIDIA GPU";
  const int capability = *target.capability;
  const bool hopper = backend == Backend::kSm90;
  if (hopper ? capability != 90 : capability < 80) {
    return std::string("it needs compute capability ") + (hopper ? "9.0" : "8.0 or later") + ", not " +
           dotted(capability);
  }
  const bool built = hopper ? kBuiltSm90 : kLowestBuiltArch && capability >= *kLowestBuiltArch;
  if (built || target.assume_built) return std::nullopt;
  return "torchweld was built without it (reinstall with nvcc and TORCH_CUDA_ARCH_LIST=" + dotted(capability) + ")";
}

Refusal refuse(const Candidate& candidate, const Problem& problem, const Target& target) {
  if (auto refusal = refuse_target(candidate.backend, target)) return refusal;
  if (problem.longest_axis > kLongestAxis) return "it takes sizes up to 2^29 along an axis";
  return candidate.refusal(problem);
}

Backend select_by_name(const OpEntry& entry, const Problem& problem, const Target& target, std::string_view name) {
  if (name == name_of(Backend::kAten)) return Backend::kAten;
  std::string names;
  for (const Candidate& candidate : entry.kernels) {
    if (name_of(candidate.backend) != name) {
      names += quoted(name_of(candidate.backend)) + ", ";
    } else if (const Refusal refusal = refuse(candidate, problem, target)) {
      throw std::invalid_argument(std::string(entry.name) + ": backend " + quoted(name) +
                                  " cannot run this call: " + *refusal);
    } else {
      return candidate.backend;
    }
  }
  throw std::invalid_argument(std::string(entry.name) + ": backend must be one of \"auto\", " + names +
                              "\"aten\", but got " + quoted(name));
}

bool leaves_speed_unused(const OpEntry& entry, const Problem& problem, int capability, Backend backend) {
  if (backend == Backend::kAten) return size_of(problem.dtype) <= 2;
  // mma.sync reaches the full rate of the tensor cores everywhere else.
  const bool uses_mma = !entry.autocast_operands.empty() && !entry.sm80_calls_cublas;
  return backend == Backend::kSm80 && uses_mma && (capability / 10 == 9 || capability / 10 == 10);
}

std::string fallback_warning(const OpEntry& entry, const Selection& selection) {
  const std::string name = quoted(name_of(selection.backend));
  std::string text = "torchweld." + std::string(entry.name) + " is running on the " + name +
                     " backend, which leaves much of this GPU's speed unused.";
  for (const auto& [backend, reason] : selection.rejected) {
    text += " " + quoted(name_of(backend)) + " was passed over: " + reason + ".";
  }
  return text + " " + std::string(entry.alternative) + " should be faster here. Pass backend=" + name +
         " to silence this.";
}

}  // namespace

const std::vector<OpEntry>& op_table() {
  static const std::vector<OpEntry> table = {
      {.name = "attention",
       .kernels = {{Backend::kSm90, attention_kernels}, {Backend::kSm80, attention_kernels}},
       .alternative = "torch.nn.functional.scaled_dot_product_attention",
       .autocast_operands = {"q", "k", "v"}},
      {.name = "mla_attention",
       .kernels = {{Backend::kSm90, attention_kernels}, {Backend::kSm80, attention_kernels}},
       .alternative = "torch.nn.functional.scaled_dot_product_attention",
       .autocast_operands = {"q_nope", "q_rope", "k_nope", "k_rope", "v"}},
      {.name = "mla_decode",
       .kernels = {{Backend::kSm90, mla_decode_kernels}, {Backend::kSm80, mla_decode_kernels}},
       .alternative = "FlashInfer's paged MLA",
       .autocast_operands = {"q", "kv_cache"}},
      {.name = "neighborhood_attention",
       .kernels = {{Backend::kSm90, attention_kernels}, {Backend::kSm80, attention_kernels}},
       .alternative = "torch.nn.attention.flex_attention",
       .autocast_operands = {"q", "k", "v"}},
      {.name = "gated_delta_rule",
       .kernels = {{Backend::kSm90, unless_small_16_bit_heads}, {Backend::kSm80, unless_small_16_bit_heads}},
       .alternative = "flash-linear-attention",
       .autocast_operands = {"q", "k", "v"},
       .autocast_states = {"initial_state"}},
      {.name = "cross_entropy",
       .kernels = {{Backend::kSm80, unless_up_to_32_bit}},
       .alternative = "torch.nn.functional.cross_entropy"},
      {.name = "linear_cross_entropy",
       .kernels = {{Backend::kSm90, unless_16_bit}, {Backend::kSm80, unless_16_bit}},
       .alternative = "torch.compile of the plain formula",
       .autocast_operands = {"hidden", "weight", "bias"},
       .sm80_calls_cublas = true},
      {.name = "linear_logprobs",
       .kernels = {{Backend::kSm90, unless_16_bit}, {Backend::kSm80, unless_16_bit}},
       .alternative = "torch.compile of the plain formula",
       .autocast_operands = {"hidden", "weight", "bias"},
       .sm80_calls_cublas = true},
      {.name = "linear_jsd",
       .kernels = {{Backend::kSm80, unless_16_bit}},
       .alternative = "torch.compile of the plain formula",
       .autocast_operands = {"hidden", "weight", "teacher_hidden", "teacher_weight"},
       .sm80_calls_cublas = true},
      {.name = "moe",
       .kernels = {{Backend::kSm90, moe_kernels}, {Backend::kSm80, moe_kernels}},
       .alternative = "torch.nn.functional.grouped_mm",
       .autocast_operands = {"hidden", "gate_up_weight", "down_weight"},
       .autocast_states = {"expert_weight"}},
      {.name = "group_norm",
       .kernels = {{Backend::kSm80, unless_up_to_32_bit}},
       .alternative = "torch.nn.functional.group_norm"},
      {.name = "causal_conv1d",
       .kernels = {{Backend::kSm80, causal_conv1d_sm80}},
       .alternative = "torch.nn.functional.conv1d"},
      {.name = "rms_norm",
       .kernels = {{Backend::kSm80, unless_up_to_32_bit}},
       .alternative = "torch.nn.functional.rms_norm"},
      {.name = "layer_norm",
       .kernels = {{Backend::kSm80, unless_up_to_32_bit}},
       .alternative = "torch.nn.functional.layer_norm"},
      {.name = "dyt", .kernels = {{Backend::kSm80, unless_up_to_32_bit}}, .alternative = "torch.compile"},
      {.name = "swiglu", .kernels = {{Backend::kSm80, unless_up_to_32_bit}}, .alternative = "torch.compile"},
      {.name = "rope", .kernels = {{Backend::kSm80, unless_up_to_32_bit}}, .alternative = "torch.compile"},
      {.name = "embedding",
       .kernels = {{Backend::kSm80, unless_up_to_32_bit}},
       .alternative = "torch.nn.functional.embedding"},
      {.name = "attention_residual",
       .kernels = {{Backend::kSm80, attention_residual_sm80}},
       .alternative = "torch.compile"},
  };
  return table;
}

std::string_view name_of(Backend backend) {
  return backend == Backend::kSm90 ? "sm90" : backend == Backend::kSm80 ? "sm80" : "aten";
}

const OpEntry& entry_of(std::string_view op) {
  const auto entry = std::ranges::find(op_table(), op, &OpEntry::name);
  if (entry == op_table().end()) throw std::logic_error(std::string(op) + " is missing from the backend table");
  return *entry;
}

Selection select(const Problem& problem, const Target& target, std::string_view requested) {
  const OpEntry& entry = entry_of(problem.op);
  if (requested != "auto") return {select_by_name(entry, problem, target, requested)};

  Selection selection{Backend::kAten};
  for (const Candidate& candidate : entry.kernels) {
    Refusal refusal = refuse(candidate, problem, target);
    if (!refusal) {
      selection.backend = candidate.backend;
      break;
    }
    selection.rejected.push_back({candidate.backend, std::move(*refusal)});
  }
  if (target.capability && leaves_speed_unused(entry, problem, *target.capability, selection.backend)) {
    selection.warning = fallback_warning(entry, selection);
  }
  return selection;
}

}  // namespace torchweld
