#pragma once

namespace torchweld {

enum class Activation { kNone, kSilu, kGelu, kRelu };

}  // namespace torchweld
