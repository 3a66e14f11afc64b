// Merges the partial results that the launch before wrote: the same splits of every row, or those of a list's tail, or
// with Cfg::kPlanned, the pieces of just the queries that the work list cut.
#pragma once

#include "common/merge_splits.h"
#include "common/planned_work.h"
#include "common/tail.h"

DEVICE void merge_every_row(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  const u64 thread = u64(block_index()) * Cfg::kThreads + thread_index(), unit = thread >> p.sharers_log2;
  const u32 sharers = 1 << p.sharers_log2, rows = a.batch * a.heads * a.seq_q;
  u32 query = lesser<u64>(unit / kPieces, rows - 1), head = divide(query, p.queries);
  const Sequence sequence = sequence_of(a, divide(head, p.heads));
  const PieceOutput output(a, p.merge, sequence, head, query, unit % kPieces);
  const bool exists = unit / kPieces < rows;
  wait_for_previous_kernel();
  merge_splits(output, exists && query < sequence.len_q ? p.merge.splits.count : 0, thread & sharers - 1, sharers,
               exists);
}

DEVICE void merge_tail(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  const u32 unit = block_index() * Cfg::kThreads + thread_index(), rows = p.tail.items * p.tail.rows.value;
  const TailRow row(p.tail, lesser(unit / kPieces, rows - 1));
  const bool exists = unit / kPieces < rows && row.query < a.seq_q;
  const PieceOutput output(a, p.merge, sequence_of(a, row.batch), row.head, row.query, unit % kPieces,
                           {p.merge.splits, row.partial_row}, p.tail.rows.value);
  wait_for_previous_kernel();
  merge_splits(output, exists ? p.tail.splits.value : 0, 0, 1, exists);
}

// The list can be read at once: the launch before waited for it before it let this one start.
DEVICE void merge_cut_queries(const CombineParams& p) {
  const AttentionArgs& a = p.attention;
  const PlanSummary& summary = *reinterpret_cast<const PlanSummary*>(p.work.summary);
  const u32 units = summary.cut_queries * a.heads * kPieces, threads = block_count() * Cfg::kThreads;
  const int sharers_log2 = sharers_log2_for(summary.most_pieces, units, threads);

  const u32 own = block_index() * Cfg::kThreads + thread_index(), sharers = 1 << sharers_log2;
  for (u32 thread = own; thread - lane_index() >> sharers_log2 < units; thread += threads) {
    const u32 unit = thread >> sharers_log2;
    u32 head = lesser(unit, units - 1) / kPieces;
    const CutQuery cut = reinterpret_cast<const CutQuery*>(p.work.cut_queries)[divide(head, p.heads)];
    const PartialRow first(p.merge.splits, cut.partial_row + head);
    const PieceOutput output(a, p.merge, cut.sequence, head, cut.query, unit % kPieces, first, cut.piece_stride);
    wait_for_previous_kernel();
    merge_splits(output, unit < units ? cut.pieces : 0, thread & sharers - 1, sharers, unit < units);
  }
  wait_for_previous_kernel();  // whatever follows in the stream waits for this launch alone
}

DEVICE void run(const CombineParams& p) {
  if (Cfg::kPlanned) merge_cut_queries(p);
  else if (Cfg::kTail) merge_tail(p);
  else merge_every_row(p);
}
