// Vector clocks, which say what is ordered before what.
//
// An actor is anything whose accesses fall in numbered epochs: a wave, or one of the asynchronous units that work for
// it. A clock holds, for each actor, the last epoch known to be over, and the last that a proxy fence is known to
// follow.
#pragma once

#include <algorithm>
#include <vector>

#include "common/types.h"

namespace emu {

using Actor = u16;

class Clock {
 public:
  u32 over(Actor actor) const { return get(2 * actor); }
  u32 fenced(Actor actor) const { return get(2 * actor + 1); }

  void learn(Actor actor, u32 epoch) {
    grow(2 * actor + 2);
    epochs_[2 * actor] = std::max(epochs_[2 * actor], epoch);
  }
  void fence() {
    for (size_t i = 0; i < epochs_.size(); i += 2) epochs_[i + 1] = epochs_[i];
  }
  // Keeps what either knows.
  void join(const Clock& other) {
    grow(other.epochs_.size());
    for (size_t i = 0; i < other.epochs_.size(); ++i) epochs_[i] = std::max(epochs_[i], other.epochs_[i]);
  }
  // Keeps what both know.
  void meet(const Clock& other) {
    for (size_t i = 0; i < epochs_.size(); ++i) epochs_[i] = std::min(epochs_[i], other.get(i));
  }

 private:
  u32 get(size_t i) const { return i < epochs_.size() ? epochs_[i] : 0; }
  void grow(size_t size) {
    if (epochs_.size() < size) epochs_.resize(size);
  }

  std::vector<u32> epochs_;
};

}  // namespace emu
