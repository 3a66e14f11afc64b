// Where a consumer's O goes when an item or a segment ends: to the output, to a partial result, or to the carry.
#pragma once

#include "hopper/forward_padding.h"
#include "hopper/forward_segments.h"
#include "hopper/store.h"

// All that can be known of a thread's two rows of O before their last product has finished.
struct Ending {
  char* address[2];  // null for a row that is padding
  float scale[2];    // the last factor
  bool is_partial;   // the rows go to the workspace, for passes/combine.h to merge

  // With segments: how O and the carry are weighted in their sum, and whether that sum is the item's last.
  float own_weight[2], carry_weight[2];
  bool has_carry, ends_item;
};

class OutputWriter {
  using Output = Cfg::Output;

 public:
  DEVICE OutputWriter(const AttentionArgs& a, const ForwardOutputs& out) : a(a), out(out), output_scale(a, out.rows) {}

  // Also writes Stats and the rows' other small outputs.
  template <class Softmax>
  DEVICE Ending prepare(const Work& work, const Place<ScoreLayout>& place, const Softmax& softmax, float unit,
                        bool ends_item) {
    Ending ending;
    ending.is_partial = Cfg::kPlanned || Cfg::kTail ? work.split >= 0 : Cfg::kSplit;
    ending.has_carry = has_carry, ending.ends_item = ends_item;
    has_carry = !ends_item;
    if (Features::kHeadDescales) output_scale = {a, out.rows, place.batch, work.head};
    Output* first = Cfg::kSplit ? nullptr : row_of<Output>(out.o, place.batch, work.head, 0);
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      const int head = place.head[l], query = place.line[l];
      const bool live = query < work.sequence.len_q, writes = live && lane_index() % 4 == 0;
      float weight;
      RowTotal total = softmax.total(l, unit, weight);
      if (kSegmented) total = merge_with_carry(ending, l, total, weight), weight = 1.f;
      if (!ends_item) continue;

      if (ending.is_partial) {
        const PartialRow partial = partial_row(work, head, query);
        if (writes) *partial.total = total;
        ending.address[l] = live ? reinterpret_cast<char*>(partial.output) : nullptr;
        ending.scale[l] = weight;
      } else {
        const float normaliser = finish_row(a, out.rows, work.sequence, head, query, total, writes);
        amax_s = fmaxf(amax_s, normaliser);
        Output* row = first + (head - work.head) * out.o.stride[1] + query * out.o.stride[2];
        ending.address[l] = live ? reinterpret_cast<char*>(row) : nullptr;
        ending.scale[l] = normaliser * weight * output_scale.value;
      }
    }
    return ending;
  }

  DEVICE void store(const Ending& ending, OutputRegisters& o) {
    if (kSegmented) {
      const Carry carry(out.carry);
#pragma unroll
      for (int i = 0; i < Features::kDimV / 2; ++i) o[i] *= ending.own_weight[i / 2 % 2];
      if (ending.has_carry) carry.add_to(o, ending.carry_weight);
      if (!ending.ends_item) return carry.save(o);
    }
    if (ending.is_partial) {
#pragma unroll
      for (int l = 0; l < 2; ++l) store_line(reinterpret_cast<float*>(ending.address[l]), o, l, ending.scale[l]);
      return;
    }
#pragma unroll
    for (int l = 0; l < 2; ++l) {
      store_line(reinterpret_cast<Output*>(ending.address[l]), o, l, ending.scale[l] * output_scale.storage);
      if (Features::kFp8) amax_o = fmaxf(amax_o, largest_magnitude(o, l) * fabsf(ending.scale[l]));
    }
  }

  // The launch before zeroes the amaxes. With splits the one after raises them, and it waits for this launch alone.
  DEVICE void finish() const {
    if (Features::kFp8) wait_for_previous_kernel();
    if (Features::kFp8 && !Cfg::kSplit) raise_amax(out.rows.amax_s, amax_s), raise_amax(out.rows.amax_o, amax_o);
  }

 private:
  // `weight` takes O to the scale of `total`.
  DEVICE RowTotal merge_with_carry(Ending& ending, int line, RowTotal total, float weight) const {
    // The shuffle changes no value. It keeps the compiler from fusing the product that gave the maximum into the merge,
    // which passes/combine.h could not do.
    if (Cfg::kInvariant) total.max = shuffle_xor(total.max, 1);
    const Carry carry(out.carry);
    const MergedTotal merged(ending.has_carry ? carry.total(line) : RowTotal{-infinity(), 0.f}, total);
    ending.carry_weight[line] = merged.first_weight, ending.own_weight[line] = merged.second_weight * weight;
    if (!ending.ends_item) carry.total(line) = merged.total;
    return merged.total;
  }

  DEVICE PartialRow partial_row(const Work& work, int head, int query) const {
    if (Cfg::kPlanned) return {out.splits, work.split + (query - work.query) * a.heads + head};
    if (Cfg::kTail) return {out.splits, work.split + (query - work.query) * Cfg::kPack + head - work.head};
    return {a, out.splits, work.sequence.batch, head, query, work.split};
  }

  const AttentionArgs& a;
  const ForwardOutputs& out;
  OutputScale output_scale;
  bool has_carry = false;
  float amax_s = 0.f, amax_o = 0.f;
};
