// Dropout, by a given mask or by bits that depend on (seed, offset, batch, head, query, key) alone.
//
// One Philox4x32-10 call keys each (batch, head). One Philox2x32-7 call then gives four 16-bit draws, for queries
// {q, q + 8} and keys {k, k + 8}: the largest block that one thread holds both in NVIDIA's accumulator layout and in
// its transpose. engines/host has the same mapping in NumPy.
#pragma once

#include "common/fragment.h"
#include "common/tensor.h"

class DropoutStream {
 public:
  DropoutStream() = default;

  DEVICE DropoutStream(const DropoutArg& d, int batch, int head) {
    u64 seed = as_integer(d.seed), offset = as_integer(d.offset);
    u32 c[4] = {u32(offset), u32(offset >> 32), u32(batch), u32(head)};
#pragma unroll
    for (u32 round = 0; round < 10; ++round) {
      u64 first = wide_multiply(c[0], 0xD2511F53), second = wide_multiply(c[2], 0xCD9E8D57);
      c[0] = u32(second >> 32) ^ c[1] ^ (u32(seed) + round * kWeyl);
      c[1] = u32(second);
      c[2] = u32(first >> 32) ^ c[3] ^ (u32(seed >> 32) + round * 0xBB67AE85);
      c[3] = u32(first);
    }
    query_salt = c[0], key_salt = c[1], cipher_key = c[2];
  }

  // Tokens t and t + 8 are the two halves of one block.
  static DEVICE constexpr int block_of(int token) { return (token >> 4) * 8 + (token & 7); }

  // Calls for the four corners of a block share all but the last line, and the compiler merges them.
  DEVICE bool keeps(int query_block, bool query_half, int key_block, bool key_half, u32 threshold) const {
    u32 left = query_block ^ query_salt, right = key_block ^ key_salt;
#pragma unroll
    for (u32 round = 0; round < 7; ++round) {
      u64 product = wide_multiply(left, 0xD256D193);
      left = u32(product >> 32) ^ right ^ (cipher_key + round * kWeyl);
      right = u32(product);
    }
    return (query_half ? right : left) << (key_half ? 0 : 16) >= threshold << 16;
  }

 private:
  static constexpr u32 kWeyl = 0x9E3779B9;
  u32 query_salt, key_salt, cipher_key;
};

constexpr bool kDropout = Features::kRandomDropout || Features::kMaskDropout;

// What kept probabilities are multiplied by. `Dropout::apply` leaves this to the end.
DEVICE float dropout_scale(const AttentionArgs& a) { return kDropout ? as_float(a.dropout.scale) : 1.f; }

// Serves the tiles of one batch entry and one set of heads. Tiles must start at multiples of 16 along their lines.
template <class Layout> class Dropout {
 public:
  Dropout() = default;

  DEVICE Dropout(const AttentionArgs& a, const Place<Layout>& place) {
#pragma unroll
    for (int l = 0; l < Layout::kLines; l += kLinesPerBlock)
      if (Features::kRandomDropout) streams[l] = DropoutStream(a.dropout, place.batch, place.head[l]);
  }

  DEVICE void apply(const AttentionArgs& a, Scores<Layout>& p, const Place<Layout>& place) const {
    if (!kDropout) return;
    for_each_score<Layout>([&](int l, int e, int i) {
      if (Features::kRandomDropout) {
        p[i] = keeps(a.dropout.threshold, place, l, e) ? p[i] : 0.f;
      } else {
        float weight = to_float(score_element<Features::DropoutElement>(a, a.dropout.mask, place.at(l, e)));
        p[i] = p[i] == 0.f ? 0.f : p[i] * weight;  // the mask's padding may hold NaN
      }
    });
  }

 private:
  static constexpr int kLinesPerBlock = Layout::kPairedLines ? 2 : 1;

  DEVICE bool keeps(u32 threshold, const Place<Layout>& place, int l, int e) const {
    int lead = l - l % kLinesPerBlock;
    int line_block = DropoutStream::block_of(place.line[lead]);
    bool line_half = Layout::kPairedLines ? l % 2 : place.line[l] & 8;
    int along_block = DropoutStream::block_of(place.first) + DropoutStream::block_of(Layout::offset(e));
    bool along_half = ((place.first & Layout::kLaneBits) | Layout::offset(e)) & 8;
    return Layout::kKeyLines ? streams[lead].keeps(along_block, along_half, line_block, line_half, threshold)
                             : streams[lead].keeps(line_block, line_half, along_block, along_half, threshold);
  }

  DropoutStream streams[Layout::kLines];
};
