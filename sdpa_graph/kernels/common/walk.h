// The tile walk: which tiles of scores a strip of queries or keys visits, and whether each is whole or cut.
//
//   for (auto tile = KeyWalk<64>::along(a, strip); !tile.done(); tile.advance(a, strip)) {
//     ... scores of the strip's queries and tile.tokens() ...
//     tile.cut(a, strip).apply(scores, a, strip.sequence, place);
//   }
//
// A walk visits only the tiles in which something is visible. It goes along the band, or with Features::kSparse along
// the strip's list of common/blocks.h. It is a few integers, and is handed its strip at each call, so that one warp can
// start it and others can follow it.
#pragma once

#include "common/block_masks.h"
#include "common/mask.h"
#include "common/wave.h"

// The tokens that stay in place while the other side's tiles go by: some queries, or some keys, of one query head.
struct Strip {
  Sequence sequence;
  int head;
  Range tokens;
};

// Consecutive tiles of kSize tokens.
template <int kSize> struct Tiles {
  int first, count;  // `first` is a token

  // The fewest tiles that cover `tokens`, if the first starts at a multiple of kAlignment.
  template <int kAlignment = kSize> static DEVICE Tiles covering(Range tokens) {
    const int first = u32(tokens.begin) / kAlignment * kAlignment;
    return tokens.empty() ? Tiles{0, 0} : Tiles{first, ceil_div(tokens.end - first, kSize)};
  }

  DEVICE int token(int n) const { return first + n * kSize; }
  DEVICE Range tokens() const { return {first, token(count)}; }

  // Part `part` of `parts` that differ by at most one tile.
  DEVICE Tiles share(u32 part, u32 parts) const {
    const u32 each = count / parts, extra = count % parts;
    return {token(part * each + lesser(part, extra)), int(each + (part < extra))};
  }
};

enum class Side { kKeys, kQueries };
enum class Order { kAscending, kDescending };

// What hides scores in one tile.
struct Cut {
  bool by_band;
  State state;

  // A kernel that has to wait for its scores may call this first, and give `apply` the result.
  template <class Layout>
  DEVICE StoredBits<Layout> read_bits(const AttentionArgs& a, const Place<Layout>& place) const {
    if constexpr (Features::kSparse)
      if (state == kCut && has_stored_bits(a)) return {a.blocks, place};
    return {};
  }

  template <class Layout>
  DEVICE void apply(Scores<Layout>& s, const AttentionArgs& a, const Sequence& sequence, const Place<Layout>& place,
                    const StoredBits<Layout>* bits = nullptr) const {
    if (by_band) Band(a, sequence).apply(s, place);
    if constexpr (Features::kSparse) apply_state(s, a, state, place, bits);
  }
};

// A walk's place in its strip's list. It is a base so as to take no room where it is empty: NVRTC 13.0 gives a
// [[no_unique_address]] member no room in `sizeof`, but does in the code that it generates.
template <bool kExists> struct ListCursor {};
template <> struct ListCursor<true> {
  u32 word;
  TileEntry entry;
};

// Walks the tiles of kSide, for a strip of the other side.
template <Side kSide, int kSize, Order kOrder, bool kListed = Features::kSparse> struct TileWalk : ListCursor<kListed> {
  int token;  // the first of the current tile
  int left;   // the tiles that are still to be visited, the current one included

  TileWalk() = default;
  DEVICE TileWalk(int token, int left, ListCursor<kListed> cursor = {})
      : ListCursor<kListed>(cursor), token(token), left(left) {}

  // The tiles that the band and the lengths leave visible to the strip.
  template <int kAlignment = kSize> static DEVICE Tiles<kSize> span(const AttentionArgs& a, const Strip& strip) {
    const Band band(a, strip.sequence);
    return Tiles<kSize>::template covering<kAlignment>(kKeys ? band.keys(strip.tokens) : band.queries(strip.tokens));
  }

  static DEVICE TileWalk along(const AttentionArgs& a, const Strip& strip) { return along(a, strip, span(a, strip)); }

  // Walks `tiles`, which are the strip's `span` or a part of it, less those that its list leaves out.
  static DEVICE TileWalk along(const AttentionArgs& a, const Strip& strip, Tiles<kSize> tiles) {
    if constexpr (kListed) {
      const TileListsArg& lists = a.tile_lists;
      const u32 layer = layer_of(a.blocks, strip.sequence.batch, strip.head);
      const StripList list(lists, layer, quotient(strip.tokens.begin, lists.strip_size));
      const u32 first = u32(tiles.first) / kSize;
      if (tiles.count == 0) return {};
      const u32 begin = first ? word_of(lists, list.counts + first) : 0;
      const u32 end = word_of(lists, list.counts + first + tiles.count);
      return listed(a, list.entries + (kForwards ? begin : end - 1), end - begin);
    } else {
      return {kForwards ? tiles.first : tiles.token(tiles.count - 1), tiles.count};
    }
  }

  // Walks one of `parts` equal parts of the strip's tiles, for a kernel that splits them among blocks.
  template <int kAlignment = kSize>
  static DEVICE TileWalk along_part(const AttentionArgs& a, const Strip& strip, u32 part, u32 parts) {
    if constexpr (kListed) {
      const TileWalk all = along(a, strip);
      const Tiles<1> own = Tiles<1>{0, all.left}.share(part, parts);
      return parts == 1 ? all : listed(a, all.word + (kForwards ? own.first : -own.first), own.count);
    } else {
      return along(a, strip, span<kAlignment>(a, strip).share(part, parts));
    }
  }

  DEVICE bool done() const { return left == 0; }
  DEVICE bool is_last() const { return left == 1; }
  DEVICE Range tokens() const { return {token, token + kSize}; }

  // Moves to the next tile, and says whether there is one. If not, `token` stays at the last.
  DEVICE bool advance(const AttentionArgs& a, const Strip&) {
    if (--left == 0) return false;
    if constexpr (kListed) read_entry(a, this->word + (kForwards ? 1 : -1));
    else token += kForwards ? kSize : -kSize;
    return true;
  }

  // Of the current tile. `strip` is the walk's own, or one of the parts that its list was made for.
  DEVICE Cut cut(const AttentionArgs& a, const Strip& strip) const {
    const Band band(a, strip.sequence);
    Cut cut{kKeys ? band.cuts(strip.tokens, tokens()) : band.cuts(tokens(), strip.tokens), kWhole};
    if constexpr (kListed) cut.state = this->entry.state(quotient(strip.tokens.begin, a.tile_lists.part_size));
    return cut;
  }

  // How many of the next tiles are whole, one after another, not counting the walk's last; 0 or less if none is. A
  // whole wave calls this. In a list each lane looks at one tile, so a long run is found a part at a time.
  DEVICE int whole_tiles_ahead(const AttentionArgs& a, const Strip& strip) const {
    static_assert(kKeys && kForwards);
    if constexpr (kListed) {
      const int distance = lane_index() + 1;
      bool is_whole = distance < lesser(left - 1, kWaveSize);
      if (is_whole) {
        const Cut own = listed(a, this->word + distance, 1).cut(a, strip);
        is_whole = !own.by_band && own.state == kWhole;
      }
      return first_lane(!is_whole);
    } else {
      const Band band(a, strip.sequence);
      const int first_query = strip.tokens.begin, first_key = token + kSize;
      if (band.cuts(strip.tokens, {first_key, first_key + kSize})) return 0;
      const int end_key = band.keys({first_query, first_query + 1}).end;  // no later query's keys end sooner
      return lesser(left - 2, (end_key - first_key) / kSize);
    }
  }

  // A copy with `f` applied to each of its integers.
  template <class F> DEVICE TileWalk map(F f) const {
    if constexpr (kListed) return {f(token), f(left), {u32(f(this->word)), {u32(f(this->entry.bits))}}};
    else return {f(token), f(left)};
  }

 private:
  static constexpr bool kKeys = kSide == Side::kKeys, kForwards = kOrder == Order::kAscending;

  static DEVICE TileWalk listed(const AttentionArgs& a, u32 first_word, int count) {
    TileWalk walk{0, count};
    if (count > 0) walk.read_entry(a, first_word);
    return walk;
  }

  DEVICE void read_entry(const AttentionArgs& a, u32 word) {
    if constexpr (kListed)
      this->word = word, this->entry = {word_of(a.tile_lists, word)}, token = this->entry.tile() * kSize;
  }
};

// The strip that a kernel starts `rank`-th, of a head's `strips`. Rank 0 has the most tiles.
DEVICE int strip_of_rank(const AttentionArgs& a, int batch, int head, int rank, int strips, bool last_is_longest) {
  if (Features::kSparse && a.tile_lists.order) return order_of(a.tile_lists, layer_of(a.blocks, batch, head))[rank];
  return last_is_longest ? strips - 1 - rank : rank;
}

template <int kSize, Order kOrder = Order::kAscending> using KeyWalk = TileWalk<Side::kKeys, kSize, kOrder>;
template <int kSize, Order kOrder = Order::kAscending> using QueryWalk = TileWalk<Side::kQueries, kSize, kOrder>;
