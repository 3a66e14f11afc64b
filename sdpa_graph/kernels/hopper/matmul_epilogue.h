// The pointwise work after a product.
//
// What it loads along only one axis of C, such as a bias, is a vector. A spare warp copies a tile's part of each to
// shared memory while the product runs, so that the consumers neither wait for memory nor compute addresses.
// engines/hopper/matmul.py writes for_each_vector(f), which calls f(load, axis, offset in a stage, an element).
#pragma once

#include "hopper/matmul_work.h"

using VectorRing = Ring<Shared::Vectors>;
constexpr bool kHasVectors = Shared::Vectors::kStages > 0;

DEVICE void load_vectors(VectorRing& ring, const ProductTile& tile) {
  ring.wait_empty();
  for_each_vector([&]<class T>(int load, int axis, int offset, T) {
#pragma unroll 2
    for (int i = lane_index(); i < (axis == -1 ? Cfg::kColumns : Cfg::kRows); i += kWaveSize)
      shared_as<T>(ring.offset() + offset)[i] =
          tile.c_inputs(tile.first_row + (axis == -2) * i, tile.first_column + (axis == -1) * i).template load<T>(load);
  });
  ring.mark_full();
  ring.advance();
}

// A thread's elements of C in one tile.
class Results {
 public:
  const ProductTile& tile;

  // The warpgroup's rows start at `first_row` of the tile.
  DEVICE Results(const ProductTile& owner, const Sums& products, int first_row, const VectorRing& ring)
      : tile(owner), sums(products), top(first_row + Layout::row(0)), left(Layout::first_column()), vectors(ring.offset()) {}

  // In the tile, for register i of a slab.
  DEVICE int row(int slab, int i) const { return top + slab * kWarpgroupRows + i / 2 % 2 * 8; }
  DEVICE int column(int i) const { return left + i / 4 * 8 + i % 2; }

  DEVICE auto value(int slab, int i) const {
    const int r = row(slab, i), c = column(i);
    return epilogue(Inputs{tile.c_inputs(tile.first_row + r, tile.first_column + c), vectors, r, c}, sums[slab][i], 0.f);
  }

 private:
  struct Inputs : Loads::At {
    int vectors, row, column;

    template <class T> DEVICE T load(int n) const {
      int at = -1, index = 0;
      for_each_vector([&](int load, int axis, int offset, auto) {
        if (load == n) at = offset, index = axis == -1 ? column : row;
      });
      return at < 0 ? Loads::At::load<T>(n) : shared_as<T>(vectors + at)[index];
    }
  };

  const Sums& sums;
  int top, left, vectors;
};
