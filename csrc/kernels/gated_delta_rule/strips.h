// Backward saves two states for every chunk, which outweighs all of its gradients. A large dense call therefore goes in
// strips, one after another, that reuse one workspace. Each strip is a call of its own on a part of the tensors.
#pragma once

#include <vector>

#include "kernels/gated_delta_rule/plan.h"

namespace torchweld::gated_delta_rule {

struct Strip {
  Range entries, tokens;  // the tokens start with a chunk
};

// In the order in which they must run. The tokens are halved if forward has kept the state between the halves. The
// batch is halved if each half's scans still fill the GPU.
inline std::vector<Strip> strips_of(const Sizes& sizes, bool has_checkpoint, int num_sms) {
  const bool halves_batch = planning::suits_strips(sizes) && sizes.tokens >= planning::kMinOverlappedTokens &&
                            int64_t{2} * (sizes.batch / 2) * sizes.value_heads >= num_sms * 7 / 8;
  const int middle_entry = halves_batch ? sizes.batch / 2 : 0;
  const int middle_token = has_checkpoint ? checkpoint_chunk(sizes) * kChunk : 0;
  std::vector<Strip> strips;
  for (const Range entries : {Range{middle_entry, sizes.batch}, Range{0, middle_entry}}) {
    for (const Range tokens : {Range{middle_token, sizes.tokens}, Range{0, middle_token}}) {
      if (entries.size() > 0 && tokens.size() > 0) strips.push_back({entries, tokens});
    }
  }
  return strips;
}

}  // namespace torchweld::gated_delta_rule
